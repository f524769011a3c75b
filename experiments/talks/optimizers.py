"""Gradient descent, Newton and SGD: the work to reach an accuracy ρ, and an excess risk ε.

Work is counted in gradients of one example, which cost O(d) each. As in the talk, Newton's method
is not charged for its Hessians.

The problem is logistic regression. Gradient descent finds its step by backtracking, and each trial
counts. SGD's k is measured against ν/2ρ, as the slides lack a factor ½. The estimation error falls
as 1/n here, which is the case that most favours batch methods.
"""

import functools

import jax
import numpy as np

import onepass_jax as op
from experiments.report import Claim, Report, draw, legend, listed, main, panels, slope

N, RHO = 1024, 1e-3
ACCURACIES = np.geomspace(1e-1, 1e-10, 19)
BATCH = {"gradient descent": "gradient-descent", "Newton": "newton"}


@functools.cache
def design(condition, d):
    variances = np.geomspace(1, 1 / condition, d)
    return op.problems.logistic_regression(variances, optimum=1.5 / np.sqrt(d * variances))


def decompose(problem, solver, examples, runs):
    def risk(w):
        return (w - problem.optimum) @ problem.hessian @ (w - problem.optimum) / 2

    options = {"examples": examples, "accuracies": ACCURACIES, "runs": runs, "risk": risk}
    return op.studies.decompose_error(problem, solver=solver, key=jax.random.key(0), **options)


def sgd_steps(problem, targets):
    """The steps to each excess cost with the gain 1/(h_min·t); and theory's, times that cost."""
    h, g = problem.hessian, problem.gradient_covariance
    gain = 1 / np.linalg.eigvalsh(h)[0]
    constant = op.theory.excess_risk(h, op.theory.sgd_limit(h, g, gain=gain).covariance)
    tx = op.sgd(op.gains.inverse_time(gain, t0=2 * gain * np.trace(h)))
    steps = int(2 * constant / min(targets))
    result = op.study(problem, tx, runs=128, steps=steps, key=jax.random.key(0), forecast=False)
    m = result["method"]
    worst_to_come = np.maximum.accumulate(m.excess_risk[::-1])
    return np.exp(np.interp(np.log(targets), np.log(worst_to_come), np.log(m.t[::-1]))), constant


def training_set(problem):
    x, y = problem.sample_block(jax.random.key(1), (N,))
    return op.problems.from_data((x.T, y), loss="log", fit_intercept=False)


@functools.cache
def sgd_to_rho(problem):
    (steps,), constant = sgd_steps(training_set(problem), [RHO])
    return steps, constant / RHO


def run(quick: bool) -> Report:
    conditions, dimensions = ([10, 50], [4, 12]) if quick else ([3, 10, 30, 100], [4, 8, 16, 32])
    figure, (by_rho, by_condition, by_nu, by_epsilon) = panels(2, 2)
    base, rhos = design(10, 4), np.geomspace(1e-2, 1e-3 if quick else 1e-4, 5)
    epsilons, examples = (
        np.geomspace(1e-2, 1e-3, 4),
        [1024, 4096] if quick else 2 ** np.arange(8, 14),
    )

    to_rho, to_epsilon, in_condition = {}, {}, {}
    kappas = [op.theory.condition_number(design(condition, 4).hessian) for condition in conditions]
    for name, solver in BATCH.items():
        errors = decompose(base, solver, examples, runs=6 if quick else 24)
        work, excess = errors.gradients.mean(axis=0), errors.total.mean(axis=0)
        to_rho[name] = work[list(examples).index(N)]
        to_epsilon[name] = [np.min(work[excess <= e], initial=np.inf) for e in epsilons]
        found = [
            decompose(design(c, 4), solver, N, runs=1 if quick else 3).gradients[:, 0, 10]
            for c in conditions
        ]
        in_condition[name] = np.mean(found, axis=1)
        draw(by_rho, 1 / ACCURACIES, to_rho[name], label=name)
        draw(by_condition, kappas, in_condition[name], label=f"{name}, ρ = {ACCURACIES[10]:.0e}")
        draw(by_epsilon, 1 / epsilons, to_epsilon[name], label=name)

    to_rho["SGD"], constant = sgd_steps(training_set(base), rhos)
    draw(by_rho, 1 / rhos, to_rho["SGD"], theory=constant / rhos, label="SGD")
    to_epsilon["SGD"], constant = sgd_steps(base, epsilons)
    draw(by_epsilon, 1 / epsilons, to_epsilon["SGD"], theory=constant / epsilons, label="SGD")
    in_condition["SGD"], theory = np.transpose([sgd_to_rho(design(c, 4)) for c in conditions])
    draw(by_condition, kappas, in_condition["SGD"], theory=theory, label=f"SGD, ρ = {RHO:.0e}")
    in_nu, theory = np.transpose([sgd_to_rho(design(10, d)) for d in dimensions])  # G = H, so ν = d
    draw(
        by_nu,
        dimensions,
        in_nu,
        theory=theory,
        label=f"SGD, ρ = {RHO:.0e}",
        color="#009E73",
        marker="D",
    )
    by_condition.set_ylim(2e3, 1e7)
    labels = ["1/ρ", "condition number κ", "ν = tr(GH⁻¹)", "1/ε"]
    titles = 3 * [f"To an accuracy ρ, n = {N:,}"] + ["To an excess risk ε, with the best n and ρ"]
    for ax, label, title in zip(figure.axes, labels, titles, strict=True):
        ax.set(xscale="log", yscale="log", xlabel=label, ylabel="gradients", title=title)
        legend(ax, "SGD's limit, from H and G")

    descent, newton = (to_rho[name][[6, 12, 18]] / N for name in BATCH)  # at 1e-4, 1e-7 and 1e-10
    powers = {name: slope(kappas, work) for name, work in in_condition.items()}
    k = in_condition["SGD"] * 2 * RHO / 4
    rates = slope(1 / rhos, to_rho["SGD"]), slope(dimensions, in_nu)
    last = {name: work[-1] for name, work in to_epsilon.items()}
    at_the_end = f"to ε = {epsilons[-1]:.0e}: " + ", ".join(
        f"{n} {w:,.0f}" for n, w in last.items()
    )
    claims = {
        "gradient descent": Claim(
            "Gradient descent takes κ·log(1/ρ) passes.",
            bool(
                0.5 < np.divide(*np.diff(descent)) < 2 and abs(powers["gradient descent"] - 1) < 0.4
            ),
            f"{listed(descent, '.0f')} passes to 1e-4, 1e-7, 1e-10; "
            f"slope in κ {powers['gradient descent']:.2f}",
        ),
        "Newton": Claim(
            "Newton's method takes log log(1/ρ) passes, whatever κ.",
            bool(newton[-1] - newton[0] <= 2 and abs(powers["Newton"]) < 0.1),
            f"{listed(newton, '.1f')} passes; slope in κ {powers['Newton']:.2f}",
        ),
        "SGD": Claim(
            "SGD takes νk/ρ steps, with k between 1 and κ².",
            bool(np.allclose(rates, 1, atol=0.3) and ((k > 1) & (k < np.square(kappas))).all()),
            f"slopes {rates[0]:.2f} in 1/ρ and {rates[1]:.2f} in ν; k = {listed(k, '.1f')} for "
            f"κ = {listed(kappas, '.0f')}",
        ),
        "learning": Claim(
            "SGD learns faster than gradient descent.",
            bool(last["SGD"] < last["gradient descent"]),
            at_the_end,
        ),
    }
    numbers = {"to ρ": to_rho, "to ε": to_epsilon, "κ": kappas, "in κ": in_condition, "in ν": in_nu}
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__)
