"""What a server does to a process that it has to itself: signals, the log, open files and the collector."""

import gc
import logging
import os
import queue
import resource
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from akvjax.errors import InputError

_LEVELS = "debug", "info", "warning", "error"
_OPEN_FILES = 10_240  # the usual 1,024 is fewer than a full queue's connections


class _Stderr(logging.Handler):
    """Writes from a thread of its own, and loses lines rather than stop the server if nobody reads its stderr."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._lines = queue.Queue[str](10_000)
        self._writer = threading.Thread(target=self._write, name="akvjax log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n")

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait("")
        self._writer.join(0.5)
        super().close()

    def _write(self) -> None:
        with suppress(OSError):
            while line := self._lines.get():
                os.write(2, line.encode(errors="backslashreplace"))  # sys.stderr's lock would be held at exit


@contextmanager
def logging_at(level: str) -> Iterator[None]:
    """The package logs at this level: to stderr, unless the program has handlers of its own."""
    if str(level).lower() not in _LEVELS:
        raise InputError(f"There is no log level {level!r}. Choose {', '.join(_LEVELS)}.")
    package, root = logging.getLogger("akvjax"), logging.getLogger()
    with ExitStack() as undo:
        undo.callback(package.setLevel, package.level)
        package.setLevel(level.upper())
        if not root.handlers:
            root.addHandler(handler := _Stderr())
            undo.callback(handler.close)
            undo.callback(root.removeHandler, handler)
        yield


@contextmanager
def on_sigterm(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Only the main thread can handle signals."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler))
        yield


@contextmanager
def taken_over() -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    gc.freeze()  # or each full collection walks all that start-up made, and stalls every request for 0.3 s
    try:
        yield
    finally:
        gc.unfreeze()
