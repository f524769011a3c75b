"""The study of the fixtures `study-rows-*`. Run it with a folder and an offset to write one."""

import sys

import jax
import numpy as np
import optax

import onepass_jax as op


def run(steps, checkpoint=None, *, drop=40, clip=50.0, edited=0.0, offset=100.0):
    """Inputs near 100 make Newton's method keep a basis of its own."""
    x = np.column_stack([np.ones(500), offset + np.sin(np.arange(500))])
    y = np.cos(np.arange(500.0) ** 2)
    y[200:203] += edited
    problem = op.problems.from_data(
        (x, y), loss=lambda w, z: (z[0] @ w - z[1]) ** 2 / 2, init=np.zeros(2), optimum="unknown"
    )
    rate = optax.piecewise_constant_schedule(1e-5, {drop: 0.1})
    methods = {"sgd": optax.chain(optax.clip(100 * clip), optax.sgd(rate)), "newton": op.newton()}
    options = {"runs": 2, "record": [10], "key": jax.random.key(0), "checkpoint": checkpoint}
    return op.study(problem, methods, steps=steps, **options)


if __name__ == "__main__":
    run(60, sys.argv[1], offset=float(sys.argv[2]))
