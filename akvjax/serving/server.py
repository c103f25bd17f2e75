"""`serve`: the engine behind an OpenAI-compatible HTTP server."""

import gc
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from fastapi import FastAPI

from akvjax.agent.policy import CachePolicy
from akvjax.chat.messages import Json
from akvjax.chat.template import ChatTemplate
from akvjax.errors import InputError
from akvjax.models.capacity import take_most_of_each_card
from akvjax.models.checkpoint import Source, load_config
from akvjax.serving.app import make_app
from akvjax.serving.engine import Engine
from akvjax.serving.service import Service, read_policy


def serve(
    model: Source,
    *,
    host: str = "127.0.0.1",
    port: int = 30000,
    tokenizer_path: Source | None = None,
    served_model_name: str | None = None,
    cache_policy: CachePolicy | Json | str | None = None,
    **engine_options: Any,
) -> None:
    """Serve a hub id or a folder until interrupted. Other options are `Engine`'s. Port 0 takes any free port.

    `cache_policy` is for requests that name no cache field.
    """
    # A server has its cards to itself, and JAX's usual three quarters of 80 GB would not hold gpt-oss-120b.
    take_most_of_each_card()
    app, policy = make_app(), read_policy(cache_policy)
    with suppress(KeyboardInterrupt), listening(app, host, port) as url:
        # The quick checks come first, so that a mistake does not wait for the weights.
        load_config(model, engine_options.get("dtype", "auto"))
        template = ChatTemplate(tokenizer_path or model)
        print(f"Loading {model} and compiling", file=sys.stderr)
        engine = Engine(model, **engine_options)
        app.state.service = Service(engine, template, name=served_model_name or str(model), cache_policy=policy)
        print(f"Ready at {url}/v1: {engine.backend} back end, {engine.max_total_tokens:,} cache slots", file=sys.stderr)
        gc.freeze()  # or each full collection walks all that start-up made, and stalls every request for 0.3 s
        try:
            engine.run(threading.Event())
        finally:
            gc.unfreeze()


@contextmanager
def listening(app: FastAPI, host: str, port: int) -> Iterator[str]:
    """Serve `app` from a thread of its own, and give its URL."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host} port {port}: {error}. Choose another port or host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or small writes wait 40 ms for an ack
    # Idle connections must outlast a client's, or one is closed just as it is reused. httpx's last 5 s, like uvicorn's.
    timeouts: dict[str, Any] = {"timeout_keep_alive": 120, "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", **timeouts))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
        listener.close()
