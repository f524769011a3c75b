"""The two diagrams: what SGD converges to, and the online path beside the batch path.

The problem is logistic regression with d = 2, and the training set has 100 examples.
"""

import jax
import numpy as np
import optax
from scipy.special import expit

import onepass_jax as op
from experiments.report import Claim, Report, draw, legend, main, mean_and_error, panels, slope

POPULATION = op.problems.logistic_regression([1.0, 0.5])
TRAINING_SIZE = 100
SGD = op.sgd(op.gains.inverse_time(15.0, t0=30))
NEWTON = op.newton(damping=0.1)
TIMES = np.array([100, 200, 400, 800, 1600])


def draws(problem, key, count):
    x, y = problem.sample_block(key, (count,))
    return np.array(x.T, float), np.array(y, float)


@jax.jit(static_argnums=0)
def path(tx, rows):
    def step(carry, example):
        w, state = carry

        def loss(w):
            return POPULATION.loss(w, example)

        updates, state = tx.update(jax.grad(loss)(w), state, w, value_fn=loss)
        w = optax.apply_updates(w, updates)
        return (w, state), w

    return jax.lax.scan(step, (POPULATION.init, tx.init(POPULATION.init)), rows)[1]


def optimum(x, y, t):
    return op.fit(x[:t], y[:t], l2=0, method="batch", fit_intercept=False).coef


def distances(x, y, online, t):
    """The batch path's step; what the expansion leaves of it; and two distances from its end."""
    old, new = optimum(x, y, t - 1), optimum(x, y, t)
    p = expit(x[:t] @ old)
    hessian = (x[:t].T * p * (1 - p)) @ x[:t] / t
    step = -np.linalg.solve(hessian, (p[-1] - (y[t - 1] > 0)) * x[t - 1]) / t
    gaps = [new - POPULATION.optimum, new - online[t - 1], new - old, new - old - step]
    return np.linalg.norm(gaps, axis=1)


def run(quick: bool) -> Report:
    key, best, steps = jax.random.key(0), POPULATION.optimum, 10_000 if quick else 100_000
    figure, (wander, errors, paths, gaps) = panels(2, 2)

    rows = draws(POPULATION, key, TRAINING_SIZE)
    training_set = op.problems.from_data(rows, loss="log", fit_intercept=False)
    floor, numbers = np.sum((training_set.optimum - best) ** 2), {}
    for name, problem in {"population": POPULATION, "training set": training_set}.items():
        shown = np.asarray(path(SGD, draws(problem, key, 20_000)))
        shown = shown[np.unique(np.geomspace(1, 20_000, 150).astype(int)) - 1]
        wander.plot(*shown.T, marker="", linewidth=0.8, label=f"on the {name}")
        m = op.study(problem, SGD, runs=256, steps=steps, key=key, forecast=False)["method"]
        numbers[name] = m.squared_error + np.sum(
            (problem.optimum - best) * (2 * m.bias + problem.optimum - best), axis=1
        )
        draw(errors, m.t, numbers[name], label=f"on the {name}, to w*")
    draw(errors, m.t, m.squared_error, label="on the training set, to its optimum")
    errors.axhline(floor, color="black", linestyle="--", linewidth=1.2)
    wander.plot(*training_set.optimum, "kP", markersize=8, label="optimum of the set")

    found = []
    for seed in range(40 if quick else 200):
        x, y = draws(POPULATION, jax.random.fold_in(key, seed), TIMES[-1])
        online = np.asarray(path(NEWTON, (x, y)))
        found.append([distances(x, y, online, t) for t in TIMES])
    times = np.geomspace(40, TIMES[-1], 25).astype(int)
    paths.plot(*online[times - 1].T, linewidth=0.8, label="second-order SGD")
    paths.plot(
        *np.transpose([optimum(x, y, t) for t in times]), linewidth=0.8, label="batch optima"
    )
    # Single steps vary over decades, so their logarithms are averaged.
    logs, log_errors = mean_and_error(np.log(found))
    names = ["batch to w*", "batch to online", "a batch step", "its remainder"]
    rates, slopes = [-0.5, -1, -1, -2], {}
    for i, (name, rate) in enumerate(zip(names, rates, strict=True)):
        size = np.exp(logs[:, i])
        law = size[-1] * (TIMES / TIMES[-1]) ** rate
        draw(gaps, TIMES, size, size * log_errors[:, i], theory=law, label=name)
        slopes[name] = slope(TIMES, size)

    for ax, title in [
        (wander, "SGD, by what it draws from"),
        (paths, "Online and batch paths, t = 40 to 1,600"),
    ]:
        ax.plot(*best, "k*", markersize=11, label="w*")
        low, high = ax.get_ylim()
        ax.set(title=title, xlabel="w₁", ylabel="w₂", ylim=(low - 0.35 * (high - low), high))
        legend(ax, loc="lower left", ncols=2, columnspacing=1)
    errors.set(xscale="log", yscale="log", xlabel="steps t", ylabel="mean squared distance")
    gaps.set(xscale="log", yscale="log", xlabel="examples t", ylabel="distance (geometric mean)")
    gaps.set(ylim=(1e-9, 1), xticks=TIMES, xticklabels=TIMES)
    gaps.set_xticks([], minor=True)
    legend(errors, "between the two optima", loc="lower left")
    legend(gaps, "slopes −½, −1, −1, −2", loc="lower left", ncols=2)

    late = m.t >= steps / 10
    falls = [slope(m.t[late], e[late]) for e in (numbers["population"], m.squared_error)]
    claims = {
        "optima": Claim(
            "SGD goes to the optimum of whichever distribution it draws from.",
            np.allclose(falls, -1, atol=0.3),
            f"each squared distance has the slope {falls[0]:.2f} and {falls[1]:.2f}; "
            f"on the training "
            f"set, that to w* ends at {numbers['training set'][-1]:.4f}, and the optima are "
            f"{floor:.4f} apart",
        ),
        "remainder": Claim(
            "The batch path takes second-order SGD steps, up to O(1/t²).",
            abs(slopes["its remainder"] + 2) < 0.5,
            f"slopes: the step {slopes['a batch step']:.2f}, "
            f"its remainder {slopes['its remainder']:.2f}",
        ),
        "paths": Claim(
            "The two paths approach each other faster than they approach w*.",
            slopes["batch to online"] < slopes["batch to w*"] - 0.15,
            f"slopes {slopes['batch to online']:.2f} and {slopes['batch to w*']:.2f}",
        ),
    }
    return Report(figure, claims, {"t": m.t, **numbers, "slopes": slopes})


if __name__ == "__main__":
    main(run, __file__)
