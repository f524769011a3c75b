"""Functions written as C give XLA's results, at the awkward numbers too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.scipy import special

from onepass_jax.studies.fused import launch
from onepass_jax.studies.fused.statements import NoScalarFormError, Statements, c_type, each
from onepass_jax.studies.fused.translate import translate

pytestmark = pytest.mark.usefixtures("compiler")
slow = pytest.mark.slow


def kernel_of(function, *arrays):
    """A kernel that maps `function` over the first axis, and the shapes of its results."""

    def entries(name, array):
        size = int(np.prod(array.shape[1:]))
        return each(f"{name}[run * {size} + {{}}]".format, np.arange(size).reshape(array.shape[1:]))

    traced, code = jax.make_jaxpr(function)(*(x[0] for x in arrays)), Statements()
    inputs = [code.copy(entries(f"x{i}", x), x.dtype) for i, x in enumerate(arrays)]
    shapes = [jax.ShapeDtypeStruct((len(arrays[0]), *y.shape), y.dtype) for y in traced.out_avals]
    for i, (result, y) in enumerate(zip(translate(code, traced, inputs), shapes, strict=True)):
        assert result.shape == y.shape[1:]
        code.assign([entries(f"y{i}", y)], [result], [y.dtype])
    parameters = [f"const {c_type(x.dtype)}* x{i}" for i, x in enumerate(arrays)]
    parameters += [f"{c_type(y.dtype)}* y{i}" for i, y in enumerate(shapes)]
    return launch.Source(", ".join(parameters), "\n".join(code.lines)), shapes


def assert_as_xla(function, *arrays, tolerance=2e-5):
    """`function` returns a dict, whose keys name what fails."""
    arrays = [jnp.asarray(x) for x in arrays]
    (source, shapes), runs = kernel_of(function, *arrays), len(arrays[0])
    callback = launch.callback(source, launch.architecture_of(jax.local_devices()[0]), runs)
    found = buffer_callback(callback, shapes)(np.int32([0, 0, 0, runs]), *arrays)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda *xs: lax.map(lambda x: function(*x), xs))(*arrays)
    for name, ours in zip(sorted(expected), found, strict=True):
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, expected[name], tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, expected[name], err_msg=name)
    return source


def pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


AWKWARD = [0.0, -0.0, 0.3, -0.5, 1.0, -1.0, 2.5, -3.7, 17.0, 3e9, -3e9, np.inf, -np.inf, np.nan]
OF_ONE = ["abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "cos", "cosh",
          "erf", "erfc", "exp", "exp2", "expm1", "floor", "is_finite", "log", "log1p", "logistic",
          "neg", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "tan",
          "tanh"]  # fmt: skip
OF_TWO = ["add", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "mul", "ne", "rem", "sub"]


def of_floats(x, y):
    return {
        **{name: getattr(lax, name)(x) for name in OF_ONE},
        **{name: getattr(lax, name)(x, y) for name in [*OF_TWO, "atan2", "pow"]},
        **{f"power {n}": x**n for n in (-3, 0, 1, 2, 3)},
        **{kind: x.astype(kind) for kind in ("bool", "int8", "int32", "uint32")},
        "clamp": lax.clamp(y, x, jnp.ones_like(x)),
        "round to even": jnp.round(x),
        "constants": jnp.where(x > y, np.array([np.nan, np.inf]), np.array([-np.inf, 1e-30])),
    }


def test_float32_operations(nvrtc):
    nvrtc(assert_as_xla(of_floats, *pairs(AWKWARD, np.float32)))


@slow
def test_float64_operations(x64, nvrtc):
    nvrtc(assert_as_xla(of_floats, *pairs(AWKWARD, np.float64), tolerance=1e-12))


@slow
def test_gamma_functions(x64, nvrtc):
    def function(x):
        return {"0": special.gammaln(x), "1": special.digamma(x), "2": special.polygamma(1, x)}

    points = np.array([-2.3, -0.5, 1e-3, 0.4, 1, 3.3, 9.99, 10, 250, 1e9, np.nan])
    nvrtc(assert_as_xla(function, points, tolerance=1e-11))


@pytest.mark.parametrize(
    "dtype", ["int32", *(pytest.param(x, marks=slow) for x in ("int8", "uint8", "uint32", "int64"))]
)
def test_integers_wrap_and_divide_by_zero_as_in_xla(dtype, x64):
    def function(x, y):
        bitwise = {"and": x & y, "or": x | y, "xor": x ^ y, "not": ~x, "no": ~(x > y)}
        others = {"abs": abs(x), "neg": -x, "cube": x**3, "sign": jnp.sign(x), "float": x / 3}
        return {name: getattr(lax, name)(x, y) for name in OF_TWO} | bitwise | others

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert_as_xla(function, *pairs([low, max(low, -1), max(low, -7), 0, 1, 3, high], dtype))


def of_arrays(a, v, i):
    square = a @ a.T + v[0] * jnp.eye(3)  # not always positive definite
    lower = jnp.tril(a[:, :3]) + 5 * jnp.eye(3)
    both = jnp.stack([i, 1 - i])
    solves = {
        f"solve {left} {low} {turn}": lax.linalg.triangular_solve(
            lower if low else lower.T, a if left else a.T, left_side=left, lower=low,
            transpose_a=turn, unit_diagonal=left and low and turn,
        )
        for left in (True, False) for low in (True, False) for turn in (True, False)
    }  # fmt: skip
    return solves | {
        "cholesky": jnp.linalg.cholesky(square),
        "einsum": jnp.einsum("ij,kj,j->ki", a, a, v),
        "batched": jnp.einsum("ij,ij->i", a, a),
        "moves": jnp.concatenate([a[::-1, 1::2].T.ravel(), jnp.tile(v, 2), jnp.unstack(a)[1]]),
        "split": jnp.split(a, [1], axis=1)[1],
        "pad": lax.pad(a, v[0], [(1, -1, 1), (-1, 2, 0)]),
        "reshape": lax.reshape(a, (2, 6), (1, 0)),
        "reductions": jnp.stack([a.sum(0), a.max(0), a.min(0), a.prod(0), (a > 0).any(0)]),
        "running": jnp.cumsum(a, 1) + lax.cummax(a, 0, reverse=True) + jnp.cumprod(v),
        "diagonal": jnp.diagonal(a) + jnp.trace(a),
        "index": a[i] + v[i],
        "gather": a[both, both[::-1]],
        "gather columns": a[:, both],
        "gather or fill": jnp.take_along_axis(a, jnp.stack([i, i + 1, -i])[:, None], 1),
        "window": lax.dynamic_slice(a, (i, 1 - i), (2, 2)),
        "update": lax.dynamic_update_slice(a, a[:2, :1], (i, i)),
        "set": a.at[i].set(v).at[0, 1].set(7),
        "add": a.at[:, both].add(a[:, :2]),
        "add, clipped": v.at[both].add(1, mode="clip"),
        "gradient of a gather": jax.grad(
            lambda a: jax.vmap(jnp.take)(a, both[np.r_[0, 1, 0]]).sum()
        )(a),
        "switch": lax.switch(i, [jnp.sin, jnp.cos, lambda x: x[::-1]], v),
        "while": lax.while_loop(lambda c: c[0] < i, lambda c: (c[0] + 1, c[1][::-1] * 2), (0, v))[
            1
        ],
        "scan": jnp.vstack(lax.scan(lambda c, x: (c * v + x, c), v, a, reverse=True)),
    }


@slow
def test_array_operations_with_indices_inside_and_outside(nvrtc):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(26, 3, 4)), rng.normal(size=(26, 4)), np.arange(26) % 13 - 6
    nvrtc(assert_as_xla(of_arrays, *arrays, tolerance=1e-4))


# Each maps two 2 × 3 arrays to one, and is smooth and tame enough for a fixed tolerance.
PARTS = [
    lambda x, y: x + y,
    lambda x, y: jnp.tanh(x) * y,
    lambda x, y: x / (1 + y**2),
    lambda x, y: jnp.maximum(x, y[::-1]),
    lambda x, y: jnp.logaddexp(x, y),
    lambda x, y: jnp.sin(x) @ (jnp.cos(y).T @ jnp.cos(y)) / 6,
    lambda x, y: jax.nn.softmax(x, axis=0) - y.mean(axis=1, keepdims=True),
    lambda x, y: jnp.roll(x, 1) - y.T.reshape(2, 3),
    lambda x, y: jnp.hypot(x, 1) * jax.nn.sigmoid(y[0]),
    lambda x, y: x.at[1, :2].add(y[:, 2]),
    lambda x, y: jnp.cumsum(jnp.clip(x, -1, 1), axis=1) * jax.nn.gelu(y[1, 1]),
    lambda x, y: lax.fori_loop(0, 2, lambda _, z: jnp.sin(z) + y, x),
    lambda x, y: lax.cond(y[0, 0] > 0.123, jnp.sin, jnp.arctan, x),
]


@slow
@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(PARTS), st.integers(0, 9)), min_size=1, max_size=6))
def test_random_functions_and_their_gradients(program):
    def function(x, y):
        values = [x, y]
        for part, other in program:
            values.append(part(values[-1], values[other % len(values)]))
        return values[-1]

    def with_gradient(x, y):
        return {"value": function(x, y), "slope": jax.grad(lambda x: function(x, y).sum())(x)}

    with jax.enable_x64(True):
        assert_as_xla(
            with_gradient, *np.random.default_rng(0).normal(size=(2, 8, 2, 3)), tolerance=1e-9
        )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "the operation sort"),
        (lambda x: x.at[0].apply(jnp.sin), "the operation scatter"),
        (lambda x: special.polygamma(2, x), "the operation polygamma"),
        (lambda x: x.astype(jnp.bfloat16).astype(float), "type bfloat16"),
        (lambda x: jnp.sum(x[0] * np.ones(10**6)), "an array of shape"),
        (lambda x: lax.fori_loop(0, 10**4, lambda _, y: jnp.sin(y), x), "20,000 statements"),
        (lambda x: jax.debug.print("{}", x) or x, "a side effect"),
    ],
)
def test_what_has_no_scalar_form_is_refused(function, reason):
    with pytest.raises(NoScalarFormError, match=reason):
        kernel_of(function, np.ones((1, 3), np.float32))


def test_what_is_never_read_needs_no_scalar_form():
    assert_as_xla(lambda x: {"y": (jnp.sort(x), x + 1)[1]}, np.ones((1, 3)))
