"""Published schedules, edges of stability and scaling laws, found again from forecasts alone.

The power-law problem has the capacity q and the source s. The laws are those of Li et al. (2026),
Wang, Huang, Li and Wu (2026), "When and How SignSGD Outperforms SGD" and Ferbach et al. (2025).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import onepass_jax as op
from experiments.report import Claim, Report, legend, main, panels, slope

WITHIN = 0.03
EASY, HARD = {"capacity": 2.0, "source": 1.0}, {"capacity": 4.0, "source": 0.3}
DIM, STUDIED_DIM = 10**9, 100
ALPHA, BETA = 1.0, 0.4


class Found(NamedTuple):
    what: str
    published: float
    value: float


def best_schedules(quick, ax):
    """(1 − t/T)^(2q − 1) where the task is easy, and the largest gain for most of T where hard."""
    budgets = [10**4, 10**5] if quick else [10**6, 10**8]
    for name, task in {"easy": EASY}.items() if quick else {"easy": EASY, "hard": HARD}.items():
        problem, (q, s) = op.problems.power_law(DIM, **task), task.values()
        law = op.scaling_law(problem, optax.sgd, examples=budgets, schedule=True)
        shares = np.linspace(0, 0.999, 200)
        gains = law.tuned[-1].schedule((shares * budgets[-1]).astype(int))
        ax.plot(shares, gains / gains.max(), marker="", label=f"q = {q:g}, s = {s:g}")
        yield Found(f"best schedule, {name}: exponent", min(s, s * q / (s * q + 1)), law.exponent)
        first = (shares > 0.02) & (shares < 0.65)
        shape = slope(1 - shares[first], gains[first])
        yield Found(
            f"best schedule, {name}: power of 1 − t/T", 2 * q - 1 if name == "easy" else 0, shape
        )
    ax.set(title="The best schedule", xlabel="t/T", ylabel="gain / its peak")


def momentum_sgd(gain, damping, nesterov):
    return optax.sgd(gain, 1 - damping, nesterov)


def large_batches(quick, ax):
    """N examples in batches of N^b, with a tuned constant gain and momentum."""
    problem, (q, s), b = op.problems.power_law(DIM, **HARD), HARD.values(), 0.4
    budgets, noisy = [10**6, 10**8] if quick else [10**8, 10**10], s / (s + 1)
    both = {"gain": (1e-3, 1.9), "damping": (1e-6, 1.0)}
    families = {
        "SGD": (optax.sgd, {"learning_rate": (1e-3, 1.9)}, min(noisy, s * (1 - b))),
        "heavy ball": (
            functools.partial(momentum_sgd, nesterov=False),
            both,
            min(noisy, 2 * s * (1 - b)),
        ),
        "Nesterov": (
            functools.partial(momentum_sgd, nesterov=True),
            both,
            min(max(noisy, s * (1 + (q - 1) * b) / (s * q + 1)), 2 * s * (1 - b)),
        ),
    }
    for name, (factory, ranges, published) in list(families.items())[: 1 if quick else 3]:
        law = op.scaling_law(
            problem, factory, examples=budgets, batch_size=lambda n: n**b, **ranges
        )
        ax.plot(law.budgets, law.risk, label=name)
        yield Found(f"{name} at B = N^0.4: exponent", published, law.exponent)
    ax.set(title="Batches of N^0.4", xlabel="N", ylabel="tuned risk", xscale="log", yscale="log")


def edges():
    """How the largest stable gain grows with B and with 1 − ρ, where the noise sets it."""
    problem = op.problems.power_law(1000, **HARD)

    def edge(batch_size, damping, nesterov=False):
        factory = functools.partial(momentum_sgd, damping=damping, nesterov=nesterov)
        with jax.enable_x64(True):  # float32 would round these momenta to 1
            return op.largest_stable(problem, factory, batch_size=batch_size, gain=(1e-9, 5.0))

    sizes, dampings = [256, 1024], [1e-5, 1e-4]
    yield Found("SGD's edge: power of B", 0, slope(sizes, [edge(x, 1.0) for x in sizes]))
    yield Found("heavy ball's edge: power of B", 1, slope(sizes, [edge(x, 1e-6) for x in sizes]))
    yield Found(
        "heavy ball's edge: power of 1 − ρ", 1, slope(dampings, [edge(16, x) for x in dampings])
    )
    sizes, dampings = [16, 32], [1e-8, 1e-7]
    yield Found(
        "Nesterov's edge: power of B",
        HARD["capacity"],
        slope(sizes, [edge(x, 1e-8, True) for x in sizes]),
    )
    yield Found(
        "Nesterov's edge: power of 1 − ρ", 1, slope(dampings, [edge(16, x, True) for x in dampings])
    )


def decaying_sign_sgd(peak, steps):
    return optax.sign_sgd(optax.linear_schedule(peak, 0, steps))


def sign_sgd():
    problem, (q, s) = op.problems.power_law(300, **EASY), EASY.values()
    law = op.scaling_law(problem, decaying_sign_sgd, examples=[3000, 30_000], peak=(3e-4, 0.1))
    yield Found("sign SGD, d = 300: exponent", min(2 * s, s * q / (s * q + 1)), law.exponent)


def dana(trace):
    """A momentum that grows with t, written as a user's transform."""
    delta = 4 + (ALPHA + BETA) / ALPHA

    def update(gradient, state, params=None):
        t, y = state
        y = (1 - delta / (delta + t)) * y + gradient
        step = 0.5 * gradient + 0.1 * (1.0 + t) ** (-1 / (2 * ALPHA)) * y
        return -step / trace, (optax.safe_increment(t), y)

    return optax.GradientTransformation(lambda w: (jnp.zeros((), int), jnp.zeros_like(w)), update)


def random_features(size):
    options = {"alpha": ALPHA, "beta": BETA, "latent_dim": 4 * size, "key": jax.random.key(0)}
    problem = op.problems.random_features(size, **options)
    trace = np.trace(problem.hessian)
    methods = {"SGD": optax.sgd(0.5 / trace), "momentum": optax.sgd(0.05 / trace, 0.9)}
    return problem, methods | {"DANA": dana(trace)}


def growing_momentum(quick, ax):
    problem, methods = random_features(300 if quick else 1500)
    steps, plain = [300, 1000] if quick else [1500, 5000], (2 * ALPHA + 2 * BETA - 1) / (2 * ALPHA)
    for name, found in op.forecast(problem, methods, steps=10**5).items():
        loss = found.excess_risk + problem.model.approximation_error
        ax.plot(found.t, loss, marker="", label=name)
        within = (found.t >= steps[0]) & (found.t <= steps[1])
        published = plain * (2 - 1 / (2 * ALPHA) if name == "DANA" else 1)
        yield Found(
            f"{name} on random features: exponent", published, -slope(found.t[within], loss[within])
        )
    ax.set(title="Random features", xlabel="steps", ylabel="loss", xscale="log", yscale="log")


def studied(quick):
    """For small cases of each kind, the runs' risk against the forecast's, in standard errors."""
    easy, hard = (op.problems.power_law(STUDIED_DIM, **task) for task in (EASY, HARD))
    features, methods = random_features(STUDIED_DIM)
    cases = [(features, methods, 1), (hard, {"Nesterov": momentum_sgd(0.5, 0.02, True)}, 16)]
    if not quick:
        tuned = op.tune_schedule(easy, optax.sgd, steps=1000, minimize="excess_risk")
        cases.append((easy, {"tuned": tuned.method, "sign": decaying_sign_sgd(0.02, 1000)}, 1))
    for problem, each, batch_size in cases:
        options = {"steps": 1000, "batch_size": batch_size, "runs": 256, "forecast": True}
        for found in op.study(problem, each, key=jax.random.key(1), **options).methods.values():
            gap = found.excess_risk[-1] - found.forecast.excess_risk[-1]
            yield abs(gap) / found.excess_risk_stderr[-1]


def run(quick: bool) -> Report:
    figure, axes = panels(3)
    rows = [*best_schedules(quick, axes[0]), *large_batches(quick, axes[1])]
    rows += [*growing_momentum(quick, axes[2]), *([] if quick else [*edges(), *sign_sgd()])]
    for ax in axes:
        legend(ax)
    claims = {
        row.what: Claim(
            f"{row.what} is {row.published:.3g}.",
            bool(abs(row.value - row.published) <= WITHIN),
            f"found {row.value:.3f}",
        )
        for row in rows
    }
    plain, constant, growing = (row.value for row in rows if "random features" in row.what)
    claims["DANA"] = Claim(
        "Constant momentum keeps SGD's exponent, and a growing one improves it.",
        bool(abs(constant - plain) <= WITHIN < growing - plain),
        f"{plain:.3f}, {constant:.3f} and {growing:.3f}",
    )
    gaps = list(studied(quick))
    claims["study"] = Claim(
        "Simulated runs have the forecast risk.",
        bool(max(gaps) < 4),
        f"the largest of {len(gaps)} gaps is {max(gaps):.1f} standard errors",
    )
    return Report(figure, claims, {row.what: row[1:] for row in rows})


if __name__ == "__main__":
    main(run, __file__)
