"""One request's passage through the engine, and its response, whole or in chunks."""

import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from akvjax.cache.history import History
from akvjax.chat.grammar import Matcher
from akvjax.chat.messages import Json
from akvjax.serving.choices import Choice
from akvjax.serving.engine import Engine
from akvjax.serving.generation import Completion, Sampling, Token

_SEED_STEP = 0x9E3779B97F4A7C15  # so that no choice repeats the draws of a nearby seed


class Order(NamedTuple):
    """What a request asks of the engine."""

    histories: list[History]
    choices: list[Choice]
    """As many for each history, in its order."""
    sampling: Sampling
    matcher: Matcher | None
    echo: Json
    stream: bool
    usage_in_stream: bool
    salt: str


class Progress(NamedTuple):
    """When the first and the latest token came, by `time.monotonic`, and how many came after the first in a choice."""

    first_at: float
    last_at: float
    steps: int


class Event(NamedTuple):
    """A choice's token, with its number and the deltas that it settles. With no token, that choice has ended."""

    choice: int
    token: Token | None
    number: int
    deltas: list[Json]


class Exchange:
    """Making one submits the order, or raises `InputError`. `notify` hears of each end, and in a stream each token."""

    def __init__(self, order: Order, engine: Engine, model: str, notify: Callable[[Event], object]) -> None:
        self.order, self._notify, kind = order, notify, order.choices[0]
        self.id = f"{kind.id_prefix}-{uuid.uuid4().hex}"
        self._heading = {"id": self.id, "created": int(time.time()), "model": model}
        self._each, self._open = len(order.choices) // len(order.histories), len(order.choices)
        self.futures: list[Future[Completion]] = []
        self.progress: Progress | None = None
        self._reason: Exception | None = None
        try:
            for index in range(len(order.choices)):
                history, draw = order.histories[index // self._each], index % self._each
                seed = None if order.sampling.seed is None else order.sampling.seed + draw * _SEED_STEP
                on_token, matcher = partial(self._on_token, index, count()), order.matcher and order.matcher.copy()
                sampling = replace(order.sampling, seed=seed)
                self.futures.append(engine.submit(history, sampling, on_token, matcher, cache_salt=order.salt))
                self.futures[-1].add_done_callback(partial(self._on_end, index))
        except BaseException:
            self.cancel()
            raise

    def cancel(self, reason: Exception | None = None) -> None:
        """End the choices that have not ended. Asking for their completions then raises `reason`."""
        self._reason = self._reason or reason
        for future in self.futures:
            future.cancel()

    def completion(self, choice: int) -> Completion:
        """That of a choice which has ended. Raises whatever cut it short."""
        if self._reason and self.futures[choice].cancelled():
            raise self._reason
        return self.futures[choice].result()

    def response(self) -> Json:
        """The whole of it, once every choice has ended."""
        choices = [choice.whole(self.completion(index)) for index, choice in enumerate(self.order.choices)]
        whole = {**self._heading, "object": self.order.choices[0].objects[0], "choices": choices}
        return whole | {"usage": self.usage(), "cache": self.order.echo}

    def first_chunks(self) -> list[Json]:
        return self._chunks([piece for choice in self.order.choices for piece in choice.opening()])

    def chunks(self, event: Event) -> list[Json]:
        """What a stream has for an event. Give each event in turn, from one thread."""
        choice = self.order.choices[event.choice]
        if event.token:
            return self._chunks(choice.pieces(event.deltas, event.token, event.number))
        chunks = self._chunks(choice.closing(self.completion(event.choice)))
        self._open -= 1
        if not self._open:
            if self.order.usage_in_stream:
                chunks.append(chunks[-1] | {"choices": [], "usage": self.usage()})
            chunks[-1]["cache"] = self.order.echo
        return chunks

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        completions = [future.result() for future in self.futures]
        prompt, made = sum(map(len, self.order.histories)), sum(len(completion.tokens) for completion in completions)
        firsts, names = completions[:: self._each], ("cached_tokens", "repos_tokens", "drop_skipped_tokens")
        details = {name: sum(getattr(first.usage, name) for first in firsts) for name in names}
        counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return counts | {"prompt_tokens_details": details}

    def _chunks(self, choices: list[Json]) -> list[Json]:
        return [{**self._heading, "object": self.order.choices[0].objects[1], "choices": [each]} for each in choices]

    def _on_token(self, index: int, numbers: Iterator[int], token: Token) -> bool:
        deltas, number, now = self.order.choices[index].push(token), next(numbers), time.monotonic()
        first_at, _, steps = self.progress or (now, now, 0)
        self.progress = Progress(first_at, now, max(steps, number))
        if self.order.stream:
            self._notify(Event(index, token, number, deltas))
        return self.order.choices[index].ended

    def _on_end(self, index: int, _: Future[Completion]) -> None:
        self._notify(Event(index, None, 0, []))
