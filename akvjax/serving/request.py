"""A request inside the engine: what it asked for, whether that can be served, and what it has made."""

import math
import secrets
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from akvjax.attention.plan import PAGE
from akvjax.cache.history import History, integers, require_within
from akvjax.cache.timeline import Timeline
from akvjax.errors import TOO_LONG, InputError, naming, position_limit_error
from akvjax.models.config import Config
from akvjax.serving import trie
from akvjax.serving.generation import Completion, Sampling, Token, Usage
from akvjax.serving.restore import pages_needed
from akvjax.serving.steering import Constraint, Steering

OnToken = Callable[[Token], bool | None]
"""Called in the engine's thread with each token as it is made. A true result ends the request there."""


class Request:
    """Refuses what could never be served. That depends on the request alone, never on what is cached."""

    def __init__(
        self,
        prompt: History,
        sampling: Sampling,
        on_token: OnToken | None,
        config: Config,
        pages: int,
        constraint: Constraint | None = None,
        salt: str = "",
    ) -> None:
        if not len(prompt):
            raise InputError("The history is empty. Append at least one token.")
        for param, name, ids in (
            ("prompt", "Token id", prompt.tokens),
            ("stop_token_ids", "Stop token id", sampling.stop_token_ids),
            ("logit_bias", "The biased token id", sampling.logit_bias),
        ):
            with naming(param):
                require_within(integers(ids, param), config.vocab_size, name, "the model's vocabulary")
        self.prompt, self.sampling, self.on_token, self.salt = prompt, sampling, on_token, salt
        self.timeline = Timeline(prompt)
        self.max_tokens = _max_tokens(prompt, self.timeline, sampling.max_tokens, config.max_positions, pages)
        self.stop_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else config.eos_token_ids)}
        self.steering = Steering(sampling, constraint) or None
        self.seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed) % 2**64
        self.future: Future[Completion] = Future()
        self.tokens: list[Token] = []
        self.fates = np.zeros(len(prompt), np.int8)
        self.cold = False
        """Whether to ignore the cache, because what matches there takes more pages than the pool has."""
        self.probation = 0
        """After a step has failed: the tokens that it must yet make before it is not taken for the cause."""
        self.work, self.peak_pages = 0, 0
        """The tokens that its prefill was to compute when it was last matched, and the pages that this takes."""
        self.pages_awaited = 0
        """While it waits: how many unpinned pages make it worth matching again."""
        self.continues: list[trie.Node] | None = None
        """While it waits: the idle conversations on its path, once they have been looked up."""

    def history(self) -> History:
        return self.prompt.append([token.id for token in self.tokens])

    def accept(self, ids: list[int], logprobs: list[float]) -> Completion | None:
        """Take the chosen token, which comes before the likeliest ones. Gives the completion if that ends it."""
        self.probation = max(self.probation - 1, 0)
        if not math.isfinite(logprobs[0]):
            raise FloatingPointError("The model's output is not finite. If float16 overflowed, use dtype float32.")
        stopped = ids[0] in self.stop_ids
        if not stopped:
            top = tuple(zip(ids[1 : 1 + self.sampling.top_logprobs], logprobs[1:], strict=False))
            self.tokens.append(Token(ids[0], logprobs[0], top))
            stopped = bool(self.on_token and self.on_token(self.tokens[-1]))
            stopped |= bool(self.steering and self.steering.accept(ids[0]))
        if not stopped and len(self.tokens) < self.max_tokens:
            return None
        usage = Usage(*np.bincount(self.fates, minlength=4).tolist())
        return Completion(tuple(self.tokens), "stop" if stopped else "length", usage)

    def settle(self, outcome: Completion | Exception | None) -> None:
        """End the request. If it was cancelled, which needs no outcome, this tells those who wait for it."""
        if self.future.set_running_or_notify_cancel():
            if isinstance(outcome, Completion):
                self.future.set_result(outcome)
            else:
                self.future.set_exception(outcome)


def _max_tokens(prompt: History, timeline: Timeline, asked: int | None, limit: int, pages: int) -> int:
    if prompt.peak_position > limit:
        raise position_limit_error(prompt.peak_position, limit)
    if prompt.next_position + (asked or 1) > limit:
        remedy = f"The prompt ends at position {prompt.next_position}, so lower max_tokens, or drop entries and repos"
        with naming("max_tokens" if prompt.next_position < limit else None):
            raise position_limit_error(prompt.next_position + (asked or 1), limit, remedy)
    wanted = asked or min(limit - prompt.next_position, pages * PAGE + 1)
    length = len(prompt) + wanted - 1  # the last token made is never computed
    needed = pages_needed(np.arange(length), timeline.dropped_at(length), [])
    room = int(np.append(needed > pages, True).argmax()) * PAGE - len(prompt) + 1
    if room < (asked or 1):
        peak = needed.max() if asked else needed[: -(-len(prompt) // PAGE)].max()
        raise InputError(
            f"{TOO_LONG} It needs {peak * PAGE} cache slots at its peak, in whole pages of {PAGE}, but the pool "
            f"has {pages * PAGE}. Drop more, lower max_tokens, or raise max_total_tokens.",
            param="max_tokens" if room > 0 else None,
            code="context_length_exceeded",
        )
    return min(wanted, room)
