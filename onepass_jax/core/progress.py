"""The one progress bar."""

import sys

from tqdm import tqdm

_QUIET_SECONDS = 2.0


def progress_bar(
    total: float | None, *, description: str, unit: str, show: bool | None = None
) -> tqdm:
    """A bar on stderr that appears once the work has lasted two seconds, and clears at its end.

    With `show=None` it appears in a terminal or a notebook, and stays out of logs and pipes.
    """
    if show is None:
        show = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        unit_scale=True,
        delay=_QUIET_SECONDS,
        leave=False,
        disable=not show,
    )
