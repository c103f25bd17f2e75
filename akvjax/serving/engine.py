"""`Engine`: continues histories, computing only what its cache lacks."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Many
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, overload

from jaxtyping import DTypeLike

from akvjax.attention.plan import PAGE, TILE
from akvjax.cache.history import History
from akvjax.errors import EngineDiedError, InputError, require_number, require_type
from akvjax.models import capacity, loader, parallel
from akvjax.models.checkpoint import Source, for_xla, load_config, open_tensors
from akvjax.models.decoder import Decoder
from akvjax.serving import invariants, sizing, startup
from akvjax.serving.generation import Completion, Sampling
from akvjax.serving.request import OnToken, Request
from akvjax.serving.runner import Runner, on_accelerator
from akvjax.serving.scheduler import Limits, Scheduler, Step
from akvjax.serving.sequence import Sequence
from akvjax.serving.stats import Stats, Totals
from akvjax.serving.steering import Constraint
from akvjax.serving.trie import Snapshot, snapshot

logger = logging.getLogger(__name__)

_DEFAULTS = Sampling()


class Engine:
    """A model, a pool of cache entries and the loop that serves requests from them. Threads may share one.

    `model` is a hub id, a folder, or a model from `load`. It is split over `tp_size` devices. By default the pool is
    float32 for a float32 model and float16 for any other; `kv_cache_dtype` can make it 8-bit. It has `max_total_tokens`
    slots, or takes what the weights leave of `mem_fraction_static` of the memory. A step computes at most
    `chunked_prefill_size` tokens, for at most `max_running_requests` requests.
    """

    def __init__(
        self,
        model: Decoder | Source,
        *,
        dtype: DTypeLike = "auto",
        load_format: str = "auto",
        tp_size: int = 1,
        kv_cache_dtype: DTypeLike = "auto",
        attention_backend: str = "auto",
        max_total_tokens: int | None = None,
        mem_fraction_static: float | None = None,
        max_running_requests: int = 32,
        chunked_prefill_size: int = 512,
    ) -> None:
        for name, value, low, high in (
            ("tp_size", tp_size, 1, 2**10),
            ("max_total_tokens", max_total_tokens, PAGE, 2**31 - 2 * PAGE),
            ("mem_fraction_static", mem_fraction_static, 0.0, 1),
            ("max_running_requests", max_running_requests, 1, 2**12),
            ("chunked_prefill_size", chunked_prefill_size, 1, 2**16),
        ):
            if value is not None:
                require_number(name, value, low, high)
        if isinstance(model, Decoder) and (dtype, load_format, tp_size) != ("auto", "auto", 1):
            raise InputError("This model is loaded already. To choose dtype, load_format or tp_size, give its source.")
        config = replace(model.config if isinstance(model, Decoder) else load_config(model, dtype), tp_size=tp_size)
        mesh, pool_dtype = parallel.mesh_for(config), sizing.pool_dtype(config, kv_cache_dtype)
        self.config, self.backend = config, startup.choose_backend(attention_backend, config, pool_dtype)
        """`backend` is the name of the attention back end in use."""
        pack, memory = startup.choose_products(attention_backend, self.backend, config), capacity.memory(tp_size)
        step = chunked_prefill_size, max_running_requests
        if isinstance(model, Decoder):
            sizing.require_room_to_pack(model, pack, memory)
            model = loader.place([model], mesh, pack)
            memory = capacity.memory(tp_size).without(loader.bytes_of(model))
        elif self.backend == "reference" and dtype == "auto":
            config = for_xla(config)
        self._pages = sizing.count_pages(config, pool_dtype, memory, step, max_total_tokens, mem_fraction_static)
        if not isinstance(model, Decoder):
            model = loader.stream(config, open_tensors(model, load_format), mesh, pack)
        tiles = max_running_requests + 4 * -(-chunked_prefill_size // TILE)
        slices = min(max(2 * self._pages, 2**10), 2**17)
        self._limits = Limits(chunked_prefill_size, max_running_requests, tiles, slices)
        self._runner = Runner(model, mesh, self.backend, self._pages, pool_dtype, self._limits)
        startup.release_compiler_memory()
        self._totals = Totals()
        self._scheduler = Scheduler(self._pages, self._limits, self._totals)
        self._under_way: tuple[Step, Callable[[], Any]] | None = None
        # An accelerator runs one step while the host plans the next. On a CPU, both would want the same cores.
        self._plans_ahead = on_accelerator()
        self._inbox: deque[Request] = deque()
        self._flushes: deque[tuple[str, Future[None]]] = deque()
        self._stepping, self._next_in_line, self._wake = threading.Lock(), threading.Lock(), threading.Event()
        self._stepper: int | None = None
        self._step_began = math.inf
        self._death: str | None = None

    @property
    def max_total_tokens(self) -> int:
        """The pool's size in slots."""
        return self._pages * PAGE

    @property
    def max_running_requests(self) -> int:
        return self._limits.requests

    @property
    def pinned_tokens(self) -> int:
        """Slots in pages that running requests need. The rest of the pool is free or can be evicted."""
        return (self._pages - self._scheduler.cache.pages.unpinned) * PAGE

    @property
    def stats(self) -> Stats:
        """How the engine stands now. This waits for no step, so its figures may be from slightly different moments."""
        scheduler, pinned = self._scheduler, self.pinned_tokens
        running, waiting = len(scheduler.running), len(scheduler.waiting) + len(self._inbox)
        free, seconds = len(scheduler.cache.pages.loose) * PAGE, max(0, time.monotonic() - self._step_began)
        return Stats(running, waiting, pinned, self.max_total_tokens - pinned - free, free, seconds, self._totals)

    @property
    def trie(self) -> Snapshot:
        """A copy of the trie as it is between two steps, which draws itself in a notebook. Callbacks may read it."""
        with nullcontext() if self._stepper == threading.get_ident() else self._exclusive():
            cache = self._scheduler.cache
            return snapshot(cache.root, cache.pages.valid)

    @overload
    def generate(self, histories: History, sampling: Sampling = ..., *, cache_salt: str = ...) -> Completion: ...
    @overload
    def generate(
        self, histories: Many[History], sampling: Sampling = ..., *, cache_salt: str = ...
    ) -> list[Completion]: ...
    def generate(
        self, histories: History | Many[History], sampling: Sampling = _DEFAULTS, *, cache_salt: str = ""
    ) -> Completion | list[Completion]:
        """Continue a history, or several as one batch, and wait for the result."""
        if isinstance(histories, History):
            return self.generate([histories], sampling, cache_salt=cache_salt)[0]
        futures = []
        try:
            for history in histories:
                futures.append(self.submit(history, sampling, cache_salt=cache_salt))
            return self.wait(futures)
        finally:
            for future in futures:
                future.cancel()

    def wait(self, futures: Many[Future[Completion]]) -> list[Completion]:
        """Step until these requests have ended."""
        for future in futures:
            while not future.done():
                self.step()
        return [future.result() for future in futures]

    def submit(
        self,
        history: History,
        sampling: Sampling = _DEFAULTS,
        on_token: OnToken | None = None,
        constraint: Constraint | None = None,
        *,
        cache_salt: str = "",
    ) -> Future[Completion]:
        """Queue a request for `step` or `run`, or raise `InputError` if it can never be served.

        Cancelling the future ends the request. `on_token` is called with each token as it is made, in the thread that
        steps; a true result ends the request there. Callbacks may submit, but not step or generate. A `constraint`
        limits the tokens that can be chosen, and serves this request alone. Only requests with the same `cache_salt`
        share entries.
        """
        require_type(history, History, "Give a History, such as History().append(ids)")
        require_type(sampling, Sampling, "Give one Sampling; for several, call submit with each")
        require_type(cache_salt, str, "Give cache_salt as a string")
        request = Request(history, sampling, on_token, self.config, self._pages, constraint, cache_salt)
        self._inbox.append(request)
        self._wake.set()
        self._require_alive()  # only now, or the engine could die in between and never answer
        return request.future

    def step(self) -> bool:
        """Run one step, if there is work. Gives whether there was. On an accelerator its tokens come with the next.

        If a step fails, the cache is emptied and its requests start again, one by one: only one that fails again
        alone gets the error. If no step can be run, this raises `EngineDiedError`. An interrupt fails every request.
        """
        with self._exclusive():
            self._require_alive()
            self._step_began = time.monotonic()
            try:
                self._take_in()
                return self._step()
            except Exception as error:
                logger.exception("A step failed. Its requests start again")
                self._start_again(error)
                return True
            except BaseException as interrupt:
                for request in self._clear():
                    request.settle(RuntimeError(f"The engine's step was interrupted: {interrupt!r}"))
                self._runner.recover()
                raise
            finally:
                self._step_began = math.inf

    def run(self, stop: threading.Event) -> None:
        """Step until `stop` is set, sleeping while there is no work."""
        while not stop.is_set():
            self._wake.clear()
            if not self.step():
                self._wake.wait(0.1)

    def flush(self, salt_prefix: str = "") -> None:
        """Forget what no running request needs: all of it, or that whose `cache_salt` starts with `salt_prefix`."""
        with self._exclusive():
            self._scheduler.cache.forget_all(salt_prefix)

    def flush_soon(self, salt_prefix: str = "") -> Future[None]:
        """As `flush`, but done by the next `step`, so that the caller is not held up by a step under way."""
        self._flushes.append((salt_prefix, flushed := Future[None]()))
        self._wake.set()
        return flushed

    def check(self) -> None:
        """Raise `AssertionError` unless every page and every node of the trie is accounted for."""
        with self._exclusive():
            invariants.check(self._scheduler)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if self._stepper == threading.get_ident():
            raise RuntimeError("A callback runs within a step, so it cannot wait for another. Use submit there.")
        with ExitStack() as held:
            with self._next_in_line:  # locks are not fair: a thread that steps in a loop would keep all others out
                held.enter_context(self._stepping)
            self._stepper = threading.get_ident()
            held.callback(setattr, self, "_stepper", None)
            yield

    def _require_alive(self) -> None:
        if self._death:
            raise EngineDiedError(self._death)

    def _take_in(self) -> None:
        while self._inbox:
            self._scheduler.waiting.append(self._inbox.popleft())
        while self._flushes:
            salt_prefix, flushed = self._flushes.popleft()
            if flushed.set_running_or_notify_cancel():
                self._scheduler.cache.forget_all(salt_prefix)
                flushed.set_result(None)

    def _step(self) -> bool:
        scheduler = self._scheduler
        scheduler.remove_cancelled()
        before, self._under_way = self._under_way, None
        step = scheduler.plan_step() if not before or scheduler.can_plan_ahead() else Step()
        if step.token_ids:
            hidden = self._runner.forward(step)
            scheduler.finish_step()
        # Only sampling needs the host to have seen the tokens before, so grammars advance while the device computes.
        if before:
            self._await(*before)
        if step.token_ids:
            launched = step, self._runner.choose(step, hidden)
            if self._plans_ahead:
                self._under_way = launched
            else:
                self._await(*launched)
        return bool(before or step.token_ids)

    def _await(self, step: Step, wait: Callable[[], Any]) -> None:
        choices, running = wait(), set(self._scheduler.running)
        if step.sampled:
            for (sequence, _), *row in zip(step.sampled, choices.ids.tolist(), choices.logprobs.tolist(), strict=False):
                if sequence in running:  # or it ended while the step was under way
                    self._deliver(sequence, *row)

    def _deliver(self, sequence: Sequence, ids: list[int], logprobs: list[float]) -> None:
        request, before = sequence.request, len(sequence.request.tokens)
        outcome: Completion | Exception | None
        try:
            outcome = request.accept(ids, logprobs)
        except Exception as error:
            outcome = error
        self._totals.tokens["generated"] += len(request.tokens) - before
        if outcome is not None:
            self._scheduler.remove(sequence)
            request.settle(outcome)

    def _clear(self) -> list[Request]:
        """Empty the cache, which may list entries that were never written. Gives the requests that were under way."""
        requests, self._under_way = self._scheduler.requests, None
        self._scheduler = Scheduler(self._pages, self._limits, self._totals)
        return requests

    def _start_again(self, cause: Exception) -> None:
        self._totals.failed_steps += 1
        alone, requests = len(self._scheduler.running) <= 1, self._clear()
        try:
            self._runner.recover()
            trial = Request(History().append([0]), Sampling(max_tokens=1), None, self.config, self._pages)
            self._scheduler.waiting.append(trial)
            while self._step():
                pass
        except BaseException as error:
            self._death = f"The engine cannot run a step any more: {error!r:.500}. Start another."
            self._take_in()
            for request in (*requests, *self._clear()):
                request.settle(EngineDiedError(self._death))
            raise EngineDiedError(self._death) from error
        self._scheduler.retry(requests, cause, alone)
