"""The steps that tuned optimisers need against the batch size, from forecasts alone.

After Zhang et al. (2019), "Which Algorithmic Choices Matter at Which Batch Sizes? Insights From a
Noisy Quadratic Model". A study then checks some of the points.

The problem is not their model, so only the shapes can be compared: it is least squares with d = 8,
Gaussian inputs and the eigenvalues 1/i². Gains are constant. At each batch size,
`op.critical_batch_size` tunes the gain, and the momentum or the average's forgetting, and counts
the steps to an excess risk of 0.01.

A count can be slightly above the least. The momentum is at the end of its range, 0.95, for batches
up to 16, and so is the average's gain, 1.95, from 256 on. The paper's claims about preconditioning
are not tried.
"""

import jax
import numpy as np
import optax

import onepass_jax as op
from experiments.report import COLOURS, THEORY, Claim, Report, draw, legend, listed, main, panels

EIGENVALUES = 1 / np.arange(1, 9) ** 2
PROBLEM = op.problems.gaussian_regression(EIGENVALUES, optimum=0.0, init=1.0)
TARGET = 0.01  # of the excess risk


def heavy_ball(gain, momentum):
    return optax.sgd(gain * (1 - momentum), momentum)  # `gain` is the effective one


def moving_average(gain, forgetting):
    return op.averaged(optax.sgd(gain), forgetting=forgetting)


GAINS = (0.005, 1.95)  # gradient descent is unstable from 2
FAMILIES = {
    "SGD": (lambda gain: optax.sgd(gain), {"gain": GAINS}),
    "momentum": (heavy_ball, {"gain": (0.005, 20.0), "momentum": (0.0, 0.95)}),
    "moving average": (moving_average, {"gain": GAINS, "forgetting": (1e-4, 0.99)}),
}


def curve(name, batch_sizes):
    """The method that is tuned to reach the target in the fewest steps, by batch size."""
    factory, ranges = FAMILIES[name]
    found = op.critical_batch_size(
        PROBLEM, factory, target=TARGET, batch_sizes=batch_sizes, **ranges
    )
    return dict(zip(batch_sizes, found.tuned, strict=True))


def steps_of(tuned):
    return int(tuned.forecast.t[-1] // tuned.forecast.batch_size)


def checked(curves, size, runs):
    """Each method's measured excess risk and its standard error, after the forecast steps."""
    methods = {
        name: op.Method(points[size].method.transform, steps=steps_of(points[size]))
        for name, points in curves.items()
    }
    options = {"runs": runs, "batch_size": size, "forecast": False}
    result = op.study(PROBLEM, methods, key=jax.random.key(size), **options)
    return [(result[name].excess_risk[-1], result[name].excess_risk_stderr[-1]) for name in curves]


def run(quick: bool) -> Report:
    sizes = [4, 16, 1024] if quick else [1, 4, 16, 64, 256, 1024]
    small, large = sizes[0], sizes[-1]
    curves = {
        name: curve(name, [small, large] if quick and name != "SGD" else sizes) for name in FAMILIES
    }
    studied = [small] if quick else [small, 16, large]
    runs = 512 if quick else 2048
    measured, stderr = np.transpose([checked(curves, size, runs) for size in studied])
    forecast = np.array(
        [[points[size].forecast.excess_risk[-1] for size in studied] for points in curves.values()]
    )
    gaps = np.abs(measured - forecast) / stderr
    steps = {name: {size: steps_of(p) for size, p in curves[name].items()} for name in curves}

    figure, (needed, gains, check) = panels(3)
    for i, (name, points) in enumerate(curves.items()):
        style = THEORY | {"color": COLOURS[i], "marker": ".", "label": name}
        needed.plot(list(points), list(steps[name].values()), **style)
        gains.plot(list(points), [p.hyperparameters["gain"] for p in points.values()], **style)
        shifted = np.array(studied) * 1.2 ** (i - 1)
        draw(check, shifted, measured[i] / forecast[i], stderr[i] / forecast[i], label=name, ls="")
    perfect = steps["SGD"][small] * small / np.array(sizes)
    needed.plot(sizes, perfect, "k:", marker="", label="perfect scaling")
    needed.set(title=f"Forecast steps to an excess risk of {TARGET}", ylabel="steps", yscale="log")
    gains.set(title="The tuned gain", ylabel="learning rate / (1 − momentum)", yscale="log")
    check.axhline(1, color="black", **THEORY)
    check.set(title="A study, at those steps", ylabel="measured risk / forecast", ylim=(0.85, 1.15))
    for ax in (needed, gains, check):
        ax.set(xscale="log", xlabel="batch size")
        legend(ax)

    examples = [steps["SGD"][size] * size / (steps["SGD"][small] * small) for size in sizes]
    momentum, average = (
        [steps["SGD"][size] / steps[name][size] for size in (small, large)]
        for name in ("momentum", "moving average")
    )
    ends = f"times fewer steps than SGD with batches of {small} and {large}"
    claims = {
        "scaling": Claim(
            "SGD's steps fall as 1/batch size up to a critical size, and then level off.",
            bool(abs(examples[1] - 1) < 0.15 and examples[-1] > 4),
            f"for batches of {listed(sizes, 'd')}, the examples grow by {listed(examples)}",
        ),
        "momentum": Claim(
            "Momentum helps with large batches, and not with small ones.",
            bool(abs(momentum[0] - 1) < 0.15 and momentum[1] > 1.5),
            f"{listed(momentum)} {ends}",
        ),
        "average": Claim(
            "A moving average helps with small batches, and not with large ones.",
            bool(average[0] > 1.5 and average[1] < 1.25),
            f"{listed(average)} {ends}",
        ),
        "study": Claim(
            "Simulated runs have the forecast risk after those steps.",
            bool(gaps.max() < 4),
            f"the largest of {gaps.size} gaps is {gaps.max():.1f} standard errors",
        ),
    }
    settings = {name: [p.hyperparameters for p in curves[name].values()] for name in curves}
    numbers = {"steps": steps, "hyperparameters": settings, "studied": studied}
    numbers |= {"forecast": forecast, "measured": measured, "stderr": stderr}
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__)
