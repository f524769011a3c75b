"""The dangers of asymptotics: when averaged SGD reaches its limit, against the condition number.

The problem is least squares with d = 10, and the gain is the talk's η₀(1 + η₀h_min·t)^−¾. The onset
is read from the exact curve, which 256 runs check.

The non-asymptotic bound is 2(σ√d + R|w₀ − w*|)²/t, for the constant gain 1/(4R²). It is from Bach
and Moulines' paper of 2013 on least squares, whereas the talk cites their earlier one. The formula
has been checked against these runs, and not against the paper's text.
"""

import jax
import numpy as np

import onepass_jax as op
from experiments.report import COLOURS, THEORY, Claim, Report, draw, legend, listed, main, panels

D, NEAR = 10, 1.5  # the limit has set in once the error stays under NEAR times it


def bach_moulines(h, t):
    """Their bound of 2013 on the average's excess risk, with the constant gain 1/(4R²)."""
    radius = np.sqrt(h.sum() + 2 * h.max())
    return 2 / t * (np.sqrt(D) + radius * np.sqrt(D)) ** 2  # σ = 1, and |w₀ − w*|² = d


def run(quick: bool) -> Report:
    conditions = np.array([10, 1000] if quick else [10, 30, 100, 300, 1000, 3000])
    figure, (curves, onsets, bounds) = panels(3)
    found, deviations, slack = [], [], []
    for i, condition in enumerate(conditions):
        h = np.geomspace(1, 1 / condition, D)
        problem, radius2 = op.problems.gaussian_regression(h), h.sum() + 2 * h.max()
        gain = op.gains.annealed(1 / radius2, convexity=h[-1], power=0.75)
        t = np.geomspace(10, 30_000 + 200 * condition, 200).astype(int)
        exact = op.theory.sgd_curve(h, h, -np.ones(D), learning_rate=gain, start=0, steps=t)
        far = np.flatnonzero(t * exact.squared_error > NEAR * problem.efficient_limit)
        found.append(t[far[-1] + 1])
        if i % 2:
            continue
        methods = {"talk": op.Method.asgd(gain), "constant": op.Method.asgd(1 / (4 * radius2))}
        steps = 3000 if quick else 100_000
        result = op.study(
            problem, methods, runs=256, steps=steps, key=jax.random.key(i), forecast=False
        )
        style = {"label": f"κ = {condition}", "color": COLOURS[i // 2], "marker": "osD"[i // 2]}
        m = result["talk"]
        scale = m.t / problem.efficient_limit
        measured = scale * m.squared_error, scale * m.squared_error_stderr
        draw(curves, m.t, *measured, theory=scale * m.exact.squared_error, **style)
        misfit = (m.squared_error - m.exact.squared_error) / m.squared_error_stderr
        deviations.append(np.abs(misfit[m.t >= 100]).max())
        m = result["constant"]
        draw(bounds, m.t, m.excess_risk, m.excess_risk_stderr, theory=m.exact.excess_risk, **style)
        bounds.plot(m.t, bach_moulines(h, m.t), ":", marker="", color=style["color"])
        slack.extend((bach_moulines(h, m.t) / m.excess_risk)[m.t >= 10])
    curves.axhline(1, color="black", linewidth=0.8)
    curves.set(title="The talk's gains", xlabel="examples t", ylabel="t·E|w − w*|² / tr V")
    curves.set(xscale="log", xlim=(10, None))
    onsets.plot(conditions, found, color="black", **THEORY | {"marker": "x", "markersize": 6})
    onsets.set(xscale="log", yscale="log", xlabel="condition number κ", ylabel="examples")
    onsets.set_title(f"Under {NEAR} times the limit from")
    bounds.plot([], [], "k:", marker="", label="Bach and Moulines' bound")
    bounds.set(xscale="log", yscale="log", xlabel="examples t", ylabel="excess risk")
    bounds.set(title="A constant gain", xlim=(10, None), ylim=(None, 30))
    for ax in (curves, onsets, bounds):
        legend(ax, "exact")

    claims = {
        "onset": Claim(
            "The asymptotic regime can be long in coming.",
            bool(found[-1] > 10 * found[0]),
            f"for κ = {listed(conditions, 'd')} it takes {listed(found, '.0f')} examples",
        ),
        "exact": Claim(
            "The exact curve describes the runs before the limit does.",
            bool(max(deviations) < 4.5),
            f"the largest gap from t = 100 on is {max(deviations):.1f} standard errors",
        ),
        "bound": Claim(
            "A non-asymptotic bound holds at every t, whatever κ.",
            bool(min(slack) > 1),
            f"it is {min(slack):.0f} to {max(slack):.0f} times the measured excess risk",
        ),
    }
    return Report(figure, claims, {"conditions": conditions, "onsets": found})


if __name__ == "__main__":
    main(run, __file__)
