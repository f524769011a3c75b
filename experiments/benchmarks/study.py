"""`op.study` against plain JAX, NumPy and Numba: least squares, d = 10, 1,024 runs of 10,000 steps.

Every contender draws its own examples and returns each run's final estimate, and their errors are
checked against each other, so none wins by doing less. Parts: memory, speed, precision; and, only
if named, as each takes a minute or more, reruns and dimensions.
"""

import functools
import itertools
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from experiments.benchmarks.harness import Figure, best_seconds, measure_process, report

SIZE, RUNS, STEPS = 10, 1024, 10_000
SPECTRUM = np.geomspace(1, 0.1, SIZE)
STD = np.sqrt(SPECTRUM).astype(np.float32)


def gain(count):
    return 0.25 * (1 + 0.025 * count) ** (-2 / 3)


GAINS = gain(np.arange(STEPS)).astype(np.float32)


def plain_jax(step, init, runs=RUNS):
    """jit(vmap(scan)), with a key for each run and step."""
    import jax
    import jax.numpy as jnp

    def run(key):
        def body(carry, inputs):
            z = jax.random.normal(inputs[0], (SIZE + 1,))
            x = STD * z[:SIZE]
            return step(carry, x, jnp.sum(x) + z[SIZE], inputs[1]), None

        return jax.lax.scan(body, init, (jax.random.split(key, STEPS), jnp.arange(STEPS)))[0][0]

    run_all = jax.jit(jax.vmap(run))
    return lambda: np.asarray(run_all(jax.random.split(jax.random.key(0), runs)))


def averaged_step(carry, x, y, count):
    average, w = carry
    w = w - gain(count) * (w @ x - y) * x
    return average + (w - average) / (count + 1), w


def sherman_morrison_step(carry, x, y, count):
    w, inverse = carry
    u = inverse @ x
    k = u / (1 + x @ u)
    return w - k * (w @ x - y), inverse - k[:, None] * u[None, :]


ZEROS = np.zeros(SIZE, np.float32)
BY_HAND = {
    "averaged SGD": (averaged_step, (ZEROS, ZEROS)),
    "Newton": (sherman_morrison_step, (ZEROS, np.eye(SIZE, dtype=np.float32))),
}


def numpy_across_runs():
    rng = np.random.default_rng(0)
    w, average = np.zeros((2, SIZE, RUNS), np.float32)
    for t in range(STEPS):
        z = rng.standard_normal((SIZE + 1, RUNS), np.float32)
        x = STD[:, None] * z[:SIZE]
        w -= GAINS[t] * (np.einsum("dr,dr->r", w - 1, x) - z[SIZE]) * x
        average += (w - average) / np.float32(t + 1)
    return average.T


def numba_on_both_cores():
    import numba

    @numba.njit(nogil=True, fastmath=True)
    def loop(rng, runs, gains, std):
        averages = np.zeros((runs, SIZE), np.float32)
        x = np.empty(SIZE, np.float32)
        for average in averages:
            w = np.zeros(SIZE, np.float32)
            for t in range(STEPS):
                residual = np.float32(-rng.standard_normal())
                for j in range(SIZE):
                    x[j] = std[j] * rng.standard_normal()
                    residual += (w[j] - np.float32(1)) * x[j]
                weight = np.float32(1 / (t + 1))
                for j in range(SIZE):
                    w[j] -= gains[t] * residual * x[j]
                    average[j] += (w[j] - average[j]) * weight
        return averages

    def both():
        with ThreadPoolExecutor(2) as pool:
            generators = np.random.default_rng(0).spawn(2)
            return np.concatenate(
                list(pool.map(lambda g: loop(g, RUNS // 2, GAINS, STD), generators))
            )

    return both


def speed():
    import jax
    import optax

    import onepass_jax as op

    problem = op.problems.gaussian_regression(SPECTRUM)

    def sample(key):
        input_key, noise_key = jax.random.split(key)
        x = STD * jax.random.normal(input_key, (SIZE,))
        return x, x.sum() + jax.random.normal(noise_key)

    own = op.Problem(
        loss=lambda w, example: (w @ example[0] - example[1]) ** 2 / 2,
        sample=sample,
        init=problem.init,
        optimum=problem.optimum,
        hessian=problem.hessian,
        gradient_covariance=problem.gradient_covariance,
    )

    def study(tx, problem=problem, **options):
        options |= {"runs": RUNS, "steps": STEPS, "key": jax.random.key(0), "progress": False}
        return lambda: op.study(problem, {"mine": tx}, **options).estimates["mine"]

    averaged, bare = op.averaged(optax.sgd(gain)), {"forecast": False, "control": False}
    contenders = {
        "averaged SGD, op.study": study(averaged),
        "averaged SGD, op.study, bare": study(averaged, **bare),
        "averaged SGD, op.study with a user's sampler": study(averaged, own),
        "averaged SGD, jit(vmap(scan))": plain_jax(*BY_HAND["averaged SGD"]),
        "averaged SGD, NumPy across runs": numpy_across_runs,
        "averaged SGD, Numba on 2 threads": numba_on_both_cores(),
        "Newton, op.study": study(op.newton()),
        "Newton, jit(vmap(scan))": plain_jax(*BY_HAND["Newton"]),
    }

    def checked(name, call):
        ratio = STEPS * np.mean(np.sum((call() - 1) ** 2, axis=1)) / np.sum(1 / SPECTRUM)
        expected = 1.0 if name.startswith("Newton") else 1.14
        assert abs(ratio / expected - 1) < 0.08, f"{name} gave a ratio of {ratio}"

    calls = {name: lambda n=name, c=call: checked(n, c) for name, call in contenders.items()}
    calls["drawing the examples alone"] = study(optax.set_to_zero(), **bare)
    seconds = best_seconds(calls, repeats=2)
    for name, time in seconds.items():
        yield Figure(name, RUNS * STEPS / time / 1e6, "M steps/s")
    for ours, peer, target in [
        ("averaged SGD, op.study", "averaged SGD, jit(vmap(scan))", 6),
        ("averaged SGD, op.study, bare", "averaged SGD, Numba on 2 threads", 1),
        ("averaged SGD, op.study, bare", "drawing the examples alone", 0.85),
        ("Newton, op.study", "Newton, jit(vmap(scan))", 2),
    ]:
        name = f"{ours} against {peer.rpartition(', ')[2]}"
        yield Figure(name, seconds[peer] / seconds[ours], at_least=target)


def precision():
    """Each contender makes the runs that give the last squared error a standard error of 1%."""
    import jax
    import optax

    import onepass_jax as op

    problem = op.problems.gaussian_regression(SPECTRUM)

    def ours(tx, runs):
        options = {"runs": runs, "steps": STEPS, "key": jax.random.key(0), "progress": False}
        found = op.study(problem, {"mine": tx}, **options)["mine"]
        return found.squared_error_stderr[-1] / found.squared_error[-1]

    def theirs(run):
        errors = np.sum((run() - 1) ** 2, axis=1)
        return errors.std(ddof=1) / errors.mean() / np.sqrt(len(errors))

    for name, tx in {"averaged SGD": op.averaged(optax.sgd(gain)), "Newton": op.newton()}.items():
        few = next(runs for runs in itertools.count(128, 128) if ours(tx, runs) <= 0.01)
        many = math.ceil(RUNS * (theirs(plain_jax(*BY_HAND[name])) / 0.01) ** 2)
        calls = {"ours": functools.partial(ours, tx, few), "peer": plain_jax(*BY_HAND[name], many)}
        seconds = best_seconds(calls)
        case = f"{name}, to a standard error of 1%"
        yield Figure("runs", few, "", case=case)
        yield Figure("time", seconds["ours"], "s", case=case)
        yield Figure("runs of jit(vmap(scan))", many, "", case=case)
        yield Figure("its time", seconds["peer"], "s", case=case)
        yield Figure("speed-up", seconds["peer"] / seconds["ours"], at_least=50, case=case)


def memory():
    def peak(runs, steps):
        script = (
            "import jax, numpy as np, onepass_jax as op\n"
            "problem = op.problems.gaussian_regression(np.geomspace(1, 0.1, 10))\n"
            f"op.study(problem, ['asgd'], runs={runs}, steps={steps}, key=jax.random.key(0), "
            "forecast=False)"
        )
        return measure_process([sys.executable, "-c", script]).peak_mib

    short, long = peak(256, 10**5), peak(256, 10**6)
    yield Figure("peak memory, 256 runs of 10⁵ steps", short, "MiB")
    yield Figure("peak memory, 256 runs of 10⁶ steps", long, "MiB")
    yield Figure("peak memory, 100,000 runs of 1,000 steps", peak(10**5, 1000), "MiB", at_most=1024)


RERUNS = """
import resource, jax, onepass_jax as op
for i in range(100):
    problem = op.Problem(
        loss=lambda w, x: (w - x) ** 2 / 2,
        sample=lambda key: i + jax.random.normal(key),
        init=0.0,
        samples=2000,
    )
    op.study(problem, op.asgd(0.1), runs=128, steps=20, key=jax.random.key(0), forecast=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""

DIMENSIONS = """
import jax, numpy as np, onepass_jax as op
problem = op.problems.gaussian_regression(1 / np.arange(1.0, 10_001))
op.study(problem, {"asgd": op.asgd(0.05)}, runs=128, steps=10_000, key=jax.random.key(0))
"""


def reruns():
    """As in a notebook whose cell is run again and again: each problem and transform is new."""
    peaks = list(map(float, measure_process([sys.executable, "-c", RERUNS]).stdout.split()))
    for count in (1, 50, 100):
        yield Figure(f"peak memory after {count} of 100 new studies", peaks[count - 1], "MiB")
    yield Figure("growth over the last 50", peaks[-1] - peaks[49], "MiB", at_most=50)


def dimensions():
    usage = measure_process([sys.executable, "-c", DIMENSIONS])
    yield Figure("d = 10⁴, 128 runs of 10⁴ steps", usage.seconds, "s")
    yield Figure("its peak memory", usage.peak_mib, "MiB", at_most=1024)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, speed, precision, reruns, dimensions)}
    report(figure for part in sys.argv[1:] or list(parts)[:3] for figure in parts[part]())
