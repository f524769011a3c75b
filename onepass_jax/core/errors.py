"""The errors and warnings that the library raises on purpose, and checks of common arguments."""

import itertools
import numbers
from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """An argument, an array or a file cannot be used. The message names the cause and a remedy.

    Examples:
        >>> from onepass_jax import fit
        >>> fit([[0], [1]], [0, 1], l2=-1)
        Traceback (most recent call last):
        onepass_jax.core.errors.InputError: l2 must be at least 0, but is -1.
    """


class DivergenceError(ArithmeticError):
    """Training or a solver left the finite numbers, or did not settle. The message has a remedy.

    Examples:
        >>> from onepass_jax import fit
        >>> fit([[1e200], [1.0]], [0, 1])  # doctest: +IGNORE_EXCEPTION_DETAIL
        Traceback (most recent call last):
        DivergenceError: X or y has values so large that their squares overflow. Rescale them.
    """


class OnePassWarning(UserWarning):
    """The result stands, but there is a reason to doubt it or a way to better it.

    Examples:
        >>> import warnings, onepass_jax as op
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     model = op.fit([[0.0], [1.0]], ["no", "yes"], l2=0)  # the classes are separable
        >>> caught[0].category.__name__, model.predict([[2.0]]).tolist()
        ('OnePassWarning', ['yes'])

        To make a doubtful result an error, use `warnings.simplefilter("error", op.OnePassWarning)`.
    """


def check_count(name: str, value: object, *, minimum: int = 1) -> int:
    """Return `value` as an int. A whole float such as 1e5 is accepted."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if number.is_integer() and number >= minimum:
            return int(value) if isinstance(value, numbers.Integral) else int(number)
    raise InputError(f"{name} must be a whole number of at least {minimum}, but is {value!r}.")


def check_length(name: str, values: Iterable[T], most: int, remedy: str) -> list[T]:
    """Return `values` as a list. A longer one than `most` is refused without being read whole."""
    listed = list(itertools.islice(values, most + 1))
    if len(listed) > most:
        raise InputError(f"{name} has more than {most:,} values, which is too many. {remedy}")
    return listed


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    raise InputError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


def check_level(level: object) -> float:
    """Return the level of a confidence interval."""
    if isinstance(level, numbers.Real) and 0 < float(level) < 1:
        return float(level)
    raise InputError(f"level must be between 0 and 1, such as 0.95, but is {level!r}.")
