"""Asking an engine in this process."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import TYPE_CHECKING

from akvjax.bench.driver import Answer, Ask
from akvjax.bench.modes import Call
from akvjax.cache.history import History
from akvjax.chat.rewrites import PRESERVE
from akvjax.chat.template import ChatTemplate
from akvjax.serving.generation import Sampling, Token

if TYPE_CHECKING:
    from akvjax.serving.engine import Engine

_PATIENCE = 0.2  # seconds between looks at whether the run is over


def history_by(template: ChatTemplate, call: Call) -> History:
    return template.history(call.messages, call.cache, tools=call.tools, **{PRESERVE: True})


@contextmanager
def asking(engine: "Engine", history_of: Callable[[Call], History]) -> Iterator[Ask]:
    """Within this, the engine starts with an empty cache and steps in a thread of its own."""

    def ask(call: Call, over: threading.Event) -> Answer:
        times: list[float] = []

        def note(_: Token) -> None:
            times.append(time.perf_counter())

        future = engine.submit(history_of(call), Sampling(call.max_tokens, temperature=0, ignore_eos=True), note)
        while wait([future], _PATIENCE).not_done:
            if over.is_set() and future.cancel():
                return Answer(0, 0, None)
        computed = future.result().usage.computed_tokens
        return Answer(times[0], len(times), computed)

    engine.flush()
    loop = threading.Thread(target=engine.run, args=(stop := threading.Event(),))
    loop.start()
    try:
        yield ask
    finally:
        stop.set()
        loop.join()
    while engine.step():  # lets go of the requests that were given up
        pass
