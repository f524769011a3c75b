"""The online bootstrap: copies of the learner that weigh the examples at random."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from onepass_jax.core.errors import InputError, check_count
from onepass_jax.inference import critical_values
from onepass_jax.inference.intervals import Step, with_statistics
from onepass_jax.transforms.arguments import bind_keywords, ravel
from onepass_jax.transforms.keywords import with_keywords
from onepass_jax.transforms.read_out import estimate_of, gradient_point, iterate_of
from onepass_jax.transforms.states import find_states, with_own_keys


class Copies(NamedTuple):
    key: jax.Array
    estimates: jax.Array  # (copies, d)
    leaves: list[jax.Array]  # of each copy's (params, state): bare, so that no read-out finds them

    def spread(self) -> jax.Array:
        centred = self.estimates - jnp.mean(self.estimates, axis=0)
        return self._products(centred) / (len(centred) - 1)

    def _products(self, centred: jax.Array) -> jax.Array:
        return jnp.matmul(centred.T, centred, precision="highest")

    def critical_value(self, level: float) -> float:
        return critical_values.student(level, len(self.estimates) - 1)

    def why_unknown(self) -> str:
        return "one of its copies did. They take double steps, so halve the gain."


class DiagonalCopies(Copies):
    def _products(self, centred: jax.Array) -> jax.Array:
        return jnp.sum(centred**2, axis=0)


def bootstrap(
    inner: optax.GradientTransformation, *, key: jax.Array, copies: int = 50, diagonal: bool = True
) -> optax.GradientTransformationExtraArgs:
    r"""Intervals from the scatter of copies that each weigh a step's loss by 0 or 2, at random.

    .. math:: w \pm t_{B-1} \, \mathrm{sd}(w^{(1)}, \dots, w^{(B)})

    The weights have mean 1 and variance 1, so the copies scatter about the estimate as it does
    about w*. This holds for plain SGD too, and needs no Hessian. It costs B times the work and
    memory, and `update` needs `value_fn`, to take each copy's gradient. `optax.MultiSteps` must go
    inside, as the copies need the loss of every micro-batch.

    Args:
        inner: Any optax transform whose iterate or average converges.
        key: A JAX random key, for the weights.
        copies: B.
        diagonal: Read out in O(Bd). Only `contrasts` and `covariance` need the full form.

    Examples:
        >>> import onepass_jax as op
        >>> tx = bootstrap(op.asgd(0.1), key=jax.random.key(0), copies=20)
        >>> problem = op.problems.gaussian_mean()
        >>> result = op.study(problem, {"it": tx}, runs=1000, steps=500, key=jax.random.key(1))
        >>> bool(0.9 < result["it"].coverage[-1, 0] < 0.98)
        True

    References:
        [Fang, Xu and Yang (2018)](https://www.jmlr.org/papers/v19/17-370.html).
    """
    count = check_count("copies", copies, minimum=2)
    wrapped, kind = with_keywords(inner), DiagonalCopies if diagonal else Copies
    typed_key = (
        key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    )

    def start(params: Any, inner_state: optax.OptState) -> Copies:
        if find_states(inner_state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise InputError(
                "bootstrap() has the loss of a batch only, and a private optimiser needs the "
                "gradient of each example. Use random_scaling."
            )

        def copy(number: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            # A random optimiser's own noise is part of the error, so each copy must draw its own.
            state = with_own_keys(wrapped, params, inner_state, number)
            return ravel(iterate_of(params))[0], jax.tree.leaves((params, state))

        return kind(jnp.array(typed_key), *jax.vmap(copy)(jnp.arange(count)))

    def add(old: Copies, step: Step) -> Copies:
        if step.keywords.get("value_fn") is None:
            raise InputError(
                "bootstrap() needs the loss, to take the gradient of each copy. "
                "Call tx.update(grads, state, params, value_fn=loss_on_this_batch)."
            )
        loss = bind_keywords(step.keywords["value_fn"], step.keywords)
        structure = jax.tree.structure((step.params, step.inner_state))

        def advance(leaves: list[jax.Array], weight: jax.Array) -> Any:
            params, state = jax.tree.unflatten(structure, leaves)
            grads, keywords = _weighted(loss, gradient_point(params), step.keywords, weight)
            updates, state = wrapped.update(grads, state, params, **keywords)
            params = optax.apply_updates(params, updates)
            return ravel(estimate_of(state, params))[0], jax.tree.leaves((params, state))

        next_key, weight_key = jax.random.split(old.key)
        weights = 2 * jax.random.bernoulli(weight_key, shape=(count,)).astype(old.estimates.dtype)
        return kind(next_key, *jax.vmap(advance)(old.leaves, weights))

    return with_statistics("bootstrap", inner, start, add)


def _weighted(loss: Any, params: Any, keywords: Any, weight: jax.Array) -> tuple[Any, Any]:
    """A copy's gradient and keywords. It borrows the curvature factors of the main run."""

    def value_fn(w: Any, **_: Any) -> jax.Array:
        return weight * loss(w)

    value_fn.__signature__ = inspect.signature(keywords["value_fn"])  # type: ignore[attr-defined]
    value, grads = jax.value_and_grad(value_fn)(params)
    changed = {"value": value, "grad": grads, "value_fn": value_fn, "obj_fn": value_fn}
    changed["grad_fn"] = lambda w, _: jax.grad(value_fn)(w)
    for name, scale in (("curvature", jnp.sqrt(weight)), ("l2", weight)):
        changed[name] = optax.tree.scale(scale, keywords.get(name))
    return grads, {name: changed.get(name, given) for name, given in keywords.items()}
