"""Forecasts of every kind, whose numbers from release 0.2.0 are in `fixtures/forecasts.json`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import onepass_jax as op

STEPS = [10, 100, 1000, 3000, 100_000]
SPECTRUM = np.geomspace(1, 0.2, 4)


def _table(columns, **options):
    rng = np.random.RandomState(0)
    x = rng.normal(size=(300, columns))
    return op.problems.from_data((x, x[:, 0] + rng.exponential(size=300)), **options)


PROBLEMS = {
    "mean": lambda: op.problems.gaussian_mean([1.0, -2.0], noise_std=[1.0, 3.0]),
    "axes": lambda: op.problems.gaussian_regression(SPECTRUM),
    "long": lambda: op.problems.gaussian_regression(1 / np.arange(1.0, 201)),
    "rotated": lambda: op.problems.gaussian_regression(SPECTRUM, eigenvectors="random"),
    "sloped": lambda: op.problems.gaussian_regression(SPECTRUM, noise_slope=[1.0, 0, -1, 0]),
    "logistic": lambda: op.problems.logistic_regression([1.0, 0.5, 0.3]),
    "quantile": lambda: op.problems.quantile_regression([1.0, 0.5], quantile=0.8),
    "series": lambda: op.problems.autoregressive_mean(0.9),
    "td": op.problems.temporal_difference,
    "trajectory": lambda: op.problems.temporal_difference(trajectory=True),
    "randhie": op.problems.randhie,
    "narrow table": lambda: _table(3, l2=0.01),
    "wide table": lambda: _table(26),
    "own table": lambda: _table(
        3, loss=lambda p, z: (p["w"] @ z[0] - z[1]) ** 2 / 2, init={"w": np.zeros(3)}
    ),
    "poisson": lambda: op.problems.poisson_density(2.0),
    "own": lambda: op.Problem(
        loss=lambda w, x: jnp.log(jnp.cosh(x - w)),
        sample=lambda key: 2 + jax.random.laplace(key),
        init=0.0,
        samples=2**16,
    ),
}
METHODS = {
    "sgd": lambda: optax.sgd(0.02),
    "1/t": lambda: op.sgd(op.gains.inverse_time(10, t0=100)),
    "asgd": lambda: op.asgd(op.gains.power_law(0.05, power=0.6), start=50),
    "nesterov": lambda: optax.sgd(
        optax.warmup_cosine_decay_schedule(0, 0.004, 100, 5000, 1e-4), 0.9, True
    ),
    "schedule-free": lambda: optax.contrib.schedule_free_sgd(0.01),
    "lookahead": lambda: optax.lookahead(optax.sgd(0.02), 3, 0.5),
    "MultiSteps": lambda: optax.MultiSteps(op.averaged(optax.sgd(0.03)), 3),
    "decay": lambda: optax.chain(optax.add_decayed_weights(0.05), optax.sgd(0.02)),
    "adam": lambda: optax.adam(0.01),
    "rmsprop": lambda: optax.rmsprop(0.01),
    "adagrad": lambda: optax.adagrad(0.5),
    "clipped": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.02)),
}
CASES = [  # the problem, the method and the batch size
    *(("axes", name, 1) for name in METHODS),
    *(("rotated", name, 4) for name in ("nesterov", "schedule-free", "adam")),
    *(("mean", name, 2) for name in ("1/t", "adam")),
    *(("randhie", name, 8) for name in ("asgd", "rmsprop")),
    *(("logistic", name, 1) for name in ("asgd", "adagrad")),
    *((name, "asgd", 3) for name in ("quantile", "series", "td", "trajectory", "sloped")),
    *((name, "sgd", 1) for name in ("long", "narrow table", "wide table", "own table")),
    *((name, "sgd", 1) for name in ("poisson", "own", "quantile", "series", "trajectory")),
    ("randhie", "adam", 1),
]


@functools.cache
def problem_named(name):
    return PROBLEMS[name]()


def forecast(problem, method, batch_size):
    return op.forecast(
        problem_named(problem), METHODS[method](), steps=STEPS, batch_size=batch_size
    )
