"""Refuse at once what cannot fit in memory, rather than be killed later."""

import os

from onepass_jax.core.errors import InputError

_ASSUMED_BYTES = 16 * 2**30  # where the system does not say


def physical_memory() -> int:
    """This machine's memory, in bytes."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_BYTES


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Raise if `what`, which takes `needed` bytes, is larger than the machine's memory."""
    if needed > physical_memory():
        raise InputError(
            f"{what} would take {needed / 2**30:,.0f} GiB, and this machine has "
            f"{physical_memory() / 2**30:,.0f} GiB of memory. {remedy}"
        )
