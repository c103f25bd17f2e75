"""The socket, the thread that serves it, and the end of connections that are going nowhere."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from akvjax.errors import InputError
from akvjax.serving.access import require_guarded
from akvjax.serving.settings import Settings

_PATIENCE = 30  # seconds between two looks at a connection
_SEND_BUFFER = 2**17  # left alone it grows to megabytes, and a client that has stopped reading is not noticed
_ERRORS = logging.getLogger(__name__)
_ERRORS.setLevel(logging.ERROR)  # uvicorn warns twice of each offer of HTTP/2


class _Connection(H11Protocol):
    """uvicorn waits for ever on a client that does not read its answer, or does not finish the head of a request."""

    _drains = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.logger, self.access_log = _ERRORS, False  # `Config` would set these for every uvicorn in the process
        self._look(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def _look(self, before: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        between = self.cycle is None or self.cycle.response_complete
        # Between requests, uvicorn's own timer runs until the first byte of the next.
        waiting = unsent or (between and self.timeout_keep_alive_task is None)
        now = (self.cycle, unsent, self._drains) if waiting else None
        if now and now == before:
            self.transport.abort()
        self._next_look = self.loop.call_later(_PATIENCE, self._look, now)


@contextmanager
def listening(app: ASGIApp, settings: Settings) -> Iterator[str]:
    """Serve `app` from a thread with its own event loop, which leaves Jupyter's alone. Gives the URL."""
    host, family = settings.host, socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, settings.port, family, flags=socket.AI_PASSIVE)[0][-1]
        require_guarded(settings, str(address[0]))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host} port {settings.port}: {error}. Choose another.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or small writes wait 40 ms for an ack
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        timeout_keep_alive=120,  # longer than a client's, or one is closed just as it is reused
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="akvjax HTTP", daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host or address[0]}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(5)  # it may be waiting for a long text to be tokenised
        listener.close()
