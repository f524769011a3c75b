"""Second order without the d² cost: a preconditioner of low rank inside averaged SGD.

The preconditioned method is run. Plain averaged SGD needs too long, so its error is forecast, which
is exact on this problem.

The problem is least squares with d = 1,000 and Gaussian inputs, where 20 eigenvalues along random
directions are 1,000 times the rest. The start is off by 1 along every eigenvector, and the noise
has variance 1. The preconditioner has rank 20, with the gain and the start that the manual advises,
and 16 runs. Plain averaged SGD gets the best of 12 gains and starts of the same form. The saving
cannot be much more than the 21 times by which the preconditioner lowers tr H, and so raises the
stable gain.
"""

import itertools

import jax
import numpy as np
import optax

import onepass_jax as op
from experiments.report import (
    COLOURS,
    THEORY,
    Claim,
    Report,
    draw,
    legend,
    main,
    mean_and_error,
    panels,
)

LARGE = 1000.0  # the top eigenvalues over the rest
NEAR = 1.5  # times the limit
# A gain of share/trace, which falls after `fall` traces of steps; an average from `start` traces.
RECIPE = {"share": 1.0, "fall": 5, "start": 15}
TRIED_FOR_ASGD = {"share": (1.0, 1.4), "fall": (2, 5), "start": (6, 8, 11)}


def averaged(preconditioner, trace, share, fall, start):
    """`trace` is that of the Hessian after the preconditioner."""
    gain = op.gains.annealed(share / trace, convexity=1 / (share * fall), power=2 / 3)
    chain = optax.chain(preconditioner, optax.scale_by_learning_rate(gain))
    return op.averaged(chain, start=int(start * trace))


def squared_errors(problem, tx, t, runs):
    """Of each run, at the evenly spaced t. A study takes 128 runs or more, and here a few do."""

    def step(carry, example):
        (w, state), (x, y) = carry, example
        updates, state = tx.update((w @ x - y) * x, state, w, curvature=x)
        return (w + updates, state), None

    def until_record(carry, key):
        x, y = problem.sample_block(key, (int(t[0]),))
        carry = jax.lax.scan(step, carry, (x.T, y))[0]
        return carry, ((op.averaged_params(carry[1]) - problem.optimum) ** 2).sum()

    @jax.jit
    def one_run(key):
        w = jax.numpy.zeros(problem.size)
        return jax.lax.scan(until_record, (w, tx.init(w)), jax.random.split(key, len(t)))[1]

    return np.array([one_run(key) for key in jax.random.split(jax.random.key(0), runs)])


def examples_needed(t, ratio):
    """The first t from which the ratio stays under NEAR."""
    near = np.maximum.accumulate(ratio[::-1])[::-1] <= NEAR
    return float(t[near][0]) if near.any() else np.inf


def run(quick: bool) -> Report:
    size, rank, runs = (100, 2, 64) if quick else (1000, 20, 16)
    spectrum = np.r_[np.full(rank, LARGE), np.ones(size - rank)]
    limit, trace = np.sum(1 / spectrum), spectrum.sum()
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    # w* − w₀ is 1 along every eigenvector.
    problem = op.problems.gaussian_regression(spectrum, eigenvectors=basis, optimum=basis.sum(1))

    method = averaged(op.scale_by_inverse_hessian(rank=rank), size, **RECIPE)
    t = np.arange(1, 101) * size
    errors = squared_errors(problem, method, t, runs)
    t, errors = t[19::4], errors[:, 19::4]
    ratio, stderr = mean_and_error(t * errors / limit)
    needed = examples_needed(t, ratio + 2 * stderr)

    # Averaged SGD is the same in any basis, and the forecast is quickest in H's own.
    unrotated = op.problems.gaussian_regression(spectrum)
    long_t = (np.geomspace(12, 120, 60) * trace).astype(int)
    settings = [(1.0, 5, 8)] if quick else list(itertools.product(*TRIED_FOR_ASGD.values()))
    forecasts = [
        op.forecast(unrotated, averaged(optax.identity(), trace, *setting), steps=long_t)
        for setting in settings
    ]
    plain = np.min([long_t * forecast.squared_error / limit for forecast in forecasts], axis=0)
    plain_needed = examples_needed(long_t, plain)

    figure, (ax,) = panels(1)
    draw(ax, t, ratio, stderr, label=f"with a preconditioner of rank {rank}")
    ax.plot(long_t, plain, color=COLOURS[1], label="without: the best forecast", **THEORY)
    ax.axhline(NEAR, color="black", linestyle=":", marker="", linewidth=1)
    ax.set(title=f"Averaged SGD, d = {size:,}", xlabel="examples t", ylabel="t·MSE / limit")
    ax.set(xscale="log", ylim=(1, 5))
    legend(ax)
    claim = Claim(
        f"The preconditioner comes within {NEAR} times the limit on a tenth of the examples.",
        bool(10 * needed <= plain_needed < np.inf),
        f"{needed:,.0f} examples with it, and {plain_needed:,.0f} without",
    )
    numbers = {"t": t, "ratio": ratio, "stderr": stderr, "plain t": long_t, "plain ratio": plain}
    return Report(figure, {"a tenth": claim}, numbers)


if __name__ == "__main__":
    main(run, __file__)
