"""A progress bar for a search of unknown length. It counts the examples that are evaluated."""

import contextlib
import contextvars
from collections.abc import Iterator

from tqdm import tqdm

from onepass_jax.core.progress import progress_bar

_bar: contextvars.ContextVar[tqdm | None] = contextvars.ContextVar("bar", default=None)


@contextlib.contextmanager
def shown(description: str, unit: str = " examples") -> Iterator[None]:
    """Show the work that is counted inside this block, unless an outer one has a bar for it."""
    if (outer := _bar.get()) is not None and getattr(outer, "unit", unit) == unit:
        yield
        return
    with progress_bar(None, description=description, unit=unit) as bar:
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


def count(examples: int) -> None:
    bar = _bar.get()
    if bar is not None:
        bar.update(examples)
