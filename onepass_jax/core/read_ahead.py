"""Makes the next item of a generator on another thread, while the last one is in use."""

import atexit
import queue
import threading
from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 2  # for the thread to end


def prefetched(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items; another thread makes the next while the caller uses the last."""
    requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        try:
            while requests.get():
                answers.put(next(items))
        except BaseException as error:  # StopIteration too: the caller's thread deals with it
            answers.put(error)
        finally:
            items.close()

    def stop() -> None:
        requests.put(False)
        if thread is not threading.current_thread():
            thread.join(_PATIENCE_SECONDS)

    # A daemon, as it may wait on a pipe for ever; but given time to end, since a daemon that is
    # inside Arrow when Python exits aborts the process.
    thread = threading.Thread(target=serve, name="onepass-read", daemon=True)
    thread.start()
    atexit.register(stop)
    try:
        requests.put(True)
        while not isinstance(answer := answers.get(), StopIteration):
            if isinstance(answer, BaseException):
                raise answer
            requests.put(True)
            yield answer
    finally:
        atexit.unregister(stop)
        stop()
