"""`serve` and `Server`: an engine behind an OpenAI-compatible HTTP server, from its start to its end."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import fields
from typing import Any, Literal, Self, overload

from akvjax.agent.policy import CachePolicy
from akvjax.chat.messages import Json
from akvjax.chat.template import ChatTemplate
from akvjax.errors import EngineDiedError
from akvjax.models.capacity import take_most_of_each_card
from akvjax.models.checkpoint import Source, load_config
from akvjax.serving import process
from akvjax.serving.app import make_app
from akvjax.serving.engine import Engine
from akvjax.serving.listener import listening
from akvjax.serving.service import Service, read_policy
from akvjax.serving.settings import Settings
from akvjax.serving.traffic import Traffic

logger = logging.getLogger(__name__)

_TICK = 0.1  # seconds


class Server:
    """A server that runs in threads of its own. It answers 503 while `load` makes its service, and is then ready."""

    def __init__(self, load: Callable[[], Service], settings: Settings) -> None:
        self._traffic, self._stop = Traffic(settings), threading.Event()
        self.failure: str | None = None
        """Why the engine has died, if it has. The server then answers 503 until it is closed."""
        with ExitStack() as listener:
            self.url = listener.enter_context(listening(make_app(self._traffic), settings))
            """The root, such as `http://127.0.0.1:30000`. OpenAI's clients want `/v1` after it."""
            self._traffic.open(load())
            self._listener = listener.pop_all()
        self._watcher = threading.Thread(target=self._watch, args=(self.engine,), name="akvjax watch", daemon=True)
        self._watcher.start()

    def __repr__(self) -> str:
        return f"<Server at {self.url}{', closed' * self._stop.is_set()}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def engine(self) -> Engine:
        if not self._traffic.service:
            raise RuntimeError("This server is closed, and has let go of its engine.")
        return self._traffic.service.engine

    def close(self, timeout: float | None = None) -> None:
        """Refuse new requests, let the others end, and free the port and the engine.

        Those that are left after `timeout` seconds, by default `drain_timeout`, get an error.
        """
        try:
            patience = self._traffic.settings.drain_timeout if timeout is None else timeout
            self._traffic.close("The server is stopping. Try again, or try another.", patience)
        finally:
            self._stop.set()
            self._listener.close()
            self._watcher.join()
            self._traffic.service = None

    def _watch(self, engine: Engine) -> None:
        """Run the engine, and if it dies or hangs, tell every client."""
        loop = threading.Thread(target=self._run, args=(engine,), name="akvjax engine", daemon=True)
        loop.start()
        while loop.is_alive() and not self.failure:
            loop.join(_TICK)
            if engine.stats.stepping_for > (most := self._traffic.settings.watchdog_timeout):
                self._fail(f"A step of the engine has taken more than {most:g} seconds, the --watchdog-timeout.")

    def _run(self, engine: Engine) -> None:
        try:
            engine.run(self._stop)
            engine.step()  # lets go of the requests that were ended last
        except BaseException as error:
            self._fail(str(error) if isinstance(error, EngineDiedError) else f"The engine has stopped: {error!r}.")

    def _fail(self, reason: str) -> None:
        logger.error("%s", reason)
        self._traffic.close("The engine has died. The server's log says why.", 0)
        self.failure = reason


@overload
def serve(model: Source, *, block: Literal[True] = ..., **options: Any) -> None: ...
@overload
def serve(model: Source, *, block: Literal[False], **options: Any) -> Server: ...
def serve(
    model: Source,
    *,
    block: bool = True,
    tokenizer_path: Source | None = None,
    served_model_name: str | None = None,
    cache_policy: CachePolicy | Json | str | None = None,
    log_level: str = "info",
    **options: Any,
) -> Server | None:
    """Serve a hub id or a folder. Other options are those of `Settings`, such as `port` and `api_key`, and `Engine`'s.

    `cache_policy` is for requests that name no cache field. With `block=False` this gives the `Server` once it is
    ready, and leaves signals and logging alone. Otherwise it runs until Ctrl-C, or until SIGTERM and the end of the
    requests under way, and raises `EngineDiedError` if the engine dies.
    """
    settings = Settings(**{name: options.pop(name) for field in fields(Settings) if (name := field.name) in options})
    policy = read_policy(cache_policy)
    # A server has its cards to itself, and JAX's usual three quarters of 80 GB would not hold gpt-oss-120b.
    take_most_of_each_card()

    def load() -> Service:
        # The quick checks come first, so that a mistake does not wait for the weights.
        load_config(model, options.get("dtype", "auto"))
        template = ChatTemplate(tokenizer_path or model)
        print(f"Loading {model} and compiling", file=sys.stderr)
        return Service(Engine(model, **options), template, name=served_model_name or str(model), cache_policy=policy)

    if not block:
        return _announced(Server(load, settings))
    with suppress(KeyboardInterrupt), process.logging_at(log_level), process.on_sigterm(signal.default_int_handler):
        _run_to_its_end(Server(load, settings))
    return None


def _announced(server: Server) -> Server:
    backend, slots = server.engine.backend, server.engine.max_total_tokens
    print(f"Ready at {server.url}/v1: {backend} back end, {slots:,} cache slots", file=sys.stderr)
    return server


def _run_to_its_end(server: Server) -> None:
    signals: list[int] = []  # a handler may not take a lock
    try:
        with process.taken_over(), process.on_sigterm(lambda number, _: signals.append(number)):
            _announced(server)
            while not signals and not server.failure:
                time.sleep(_TICK)
            logger.info("Stopping, once the requests under way have ended")
            server.close()
    finally:
        server.close(timeout=0)
    if server.failure:
        raise EngineDiedError(server.failure)
