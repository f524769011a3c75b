"""Shortens a command that spends its time on importing, tracing and compiling, and not on runs."""

import contextlib
import gc
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator

from onepass_jax.core.errors import OnePassWarning


def dispatch_in_place() -> None:
    """Run short programs in the calling thread. It takes effect only before JAX starts a device."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def on_small_arrays() -> Iterator[None]:
    """Import the studies, and spare them BLAS threads, which small matrices only keep waiting."""
    gc.disable()  # the collector would search the modules again and again, and find nothing
    try:
        import threadpoolctl

        import onepass_jax.studies  # noqa: F401

        gc.freeze()
        gc.enable()
        with threadpoolctl.threadpool_limits(1):
            yield
    finally:
        gc.enable()
        gc.unfreeze()


@contextlib.contextmanager
def in_second_process(work: Callable[[], object]) -> Iterator[Callable[[], bool]]:
    """Start the work, as Python traces on one core only. The function waits for its success.

    Work that warns or fails says nothing, so the caller must then do it and report on it.
    """
    process = multiprocessing.get_context("spawn").Process(target=_silently, args=(work,))
    process.start()

    def has_succeeded() -> bool:
        process.join()
        return process.exitcode == 0

    try:
        yield has_succeeded
    finally:
        process.kill()
        process.join()


def _silently(work: Callable[[], object]) -> None:
    warnings.simplefilter("error", OnePassWarning)
    try:
        dispatch_in_place()
        with on_small_arrays():
            work()
    except (Exception, KeyboardInterrupt):
        sys.exit(1)
