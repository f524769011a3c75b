"""Forecasts and searches in new processes: the time, compilation included, and the peak memory."""

import sys

from experiments.benchmarks.harness import Figure, measure_process, report

SCRIPT = """
import time, jax.numpy as jnp, numpy as np, optax, onepass_jax as op
from onepass_jax import forecast, problems
rng, gain = np.random.default_rng(0), op.gains.power_law(0.02, power=0.6)
def table(d):
    x = rng.normal(size=(2000, d)) @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    return problems.from_data((x, x.sum(1) / d + rng.normal(size=2000)), fit_intercept=False)
def spectrum(d):
    return problems.gaussian_regression(1 / np.arange(1.0, d + 1))
problem, tx = {problem}, {tx}
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""
AVERAGED, ADAM = "op.asgd(gain)", "optax.adam(gain)"
POWER_LAW = "problems.power_law(10**9, capacity=2.0, source=1.0)"
CASES = [  # what, the problem, the optimiser, the steps, the most seconds
    ("d = 10, averaged SGD", "spectrum(10)", AVERAGED, 10**8, 5),
    ("d = 10, Adam", "spectrum(10)", ADAM, 10**8, 5),
    ("d = 100, Adam", "spectrum(100)", ADAM, 10**8, 30),
    ("d = 100, a table of 2,000 rows, averaged SGD", "table(100)", AVERAGED, 10**8, 10),
    ("d = 10⁴, averaged SGD", "spectrum(10**4)", AVERAGED, 10**8, 60),
    ("d = 10⁴, Adam", "spectrum(10**4)", ADAM, 10**8, 60),
    ("d = 10⁹, a power law, averaged SGD", POWER_LAW, AVERAGED, 10**9, 3),
]
KNOTS = "lambda **k: optax.sgd(lambda t: jnp.interp(t, 2e3 * np.r_[:6], jnp.array([*k.values()])))"
OTHERS = [  # what, the problem, the optimiser, the call, the most seconds
    (
        "`tune`, six knots, d = 10, T = 10⁴",
        *("spectrum(10)", KNOTS),
        "op.tune(problem, tx, steps=10**4, **dict.fromkeys('abcdef', (1e-5, 0.3)))",
        None,
    ),
    (
        "`tune_schedule`, SGD, d = 10⁹, T = 10⁶",
        *(POWER_LAW, "optax.sgd"),
        "op.tune_schedule(problem, tx, steps=10**6, minimize='excess_risk')",
        20,
    ),
]


def figures():
    for what, problem, tx, steps, most in CASES:
        script = SCRIPT.format(
            problem=problem, tx=tx, call=f"forecast(problem, tx, steps=[{steps}])"
        )
        usage = measure_process([sys.executable, "-c", script])
        horizon = "10⁹" if steps == 10**9 else "10⁸"
        yield Figure(f"to t = {horizon}, {what}", float(usage.stdout), "s", at_most=most)
        if "10⁴" in what or "10⁹" in what:
            most = 1024 if "10⁴" in what else 500
            yield Figure(f"peak memory, {what}", usage.peak_mib, "MiB", at_most=most)
    for what, problem, tx, call, most in OTHERS:
        script = SCRIPT.format(problem=problem, tx=tx, call=call)
        yield Figure(
            what, float(measure_process([sys.executable, "-c", script]).stdout), "s", at_most=most
        )


if __name__ == "__main__":
    report(figures())
