"""llama.cpp as a peer, through its low-level API: continuous batching, with drops and shifts of its own cache."""

import ctypes
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp as api
import numpy as np
from transformers import AutoConfig

from akvjax.bench.driver import Answer, Ask
from akvjax.bench.modes import Call
from akvjax.cache.history import Drop, History, Operation
from akvjax.cpu.team import THREADS
from akvjax.models.checkpoint import fetch

BATCH = 2048
_GATHER = 0.01  # seconds to wait for the agents that were just answered, so that their prompts share a batch
_SILENT = api.llama_log_callback(lambda *_: None)


class Settings(NamedTuple):
    weights: str
    """F16 or BF16."""
    flash: bool

    def __str__(self) -> str:
        return f"{self.weights}, flash attention {'on' if self.flash else 'off'}"


def convert(model: str, weights: str, path: Path) -> Path:
    """Write a checkpoint of the Llama family as GGUF, with no vocabulary."""
    import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
    from safetensors.numpy import load_file

    folder = fetch(model, "config.json", "*.safetensors")
    config, writer, kind = AutoConfig.from_pretrained(folder), gguf.GGUFWriter(path, "llama"), weights.upper()
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in sorted(Path(folder).glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring dimensions together
                tensor = (
                    tensor.reshape(-1, 2, config.head_dim // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
                )
            stored = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 else kind]
            data = gguf.quantize(tensor.astype(np.float32), stored)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Llama:
    """A model, with a float16 cache of `slots` entries for each of its sequences."""

    def __init__(self, path: Path, settings: Settings, sequences: int, slots: int) -> None:
        api.llama_log_set(_SILENT, None)
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = sequences * slots, sequences, BATCH
        options.n_threads = options.n_threads_batch = THREADS
        options.flash_attn_type, options.kv_unified = int(settings.flash), False
        self._context, self._batch = api.llama_init_from_model(self._model, options), api.llama_batch_init(BATCH, 0, 1)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self.memory, self.sequences = api.llama_get_memory(self._context), sequences

    def close(self) -> None:
        api.llama_batch_free(self._batch)
        api.llama_free(self._context)
        api.llama_model_free(self._model)

    def decode(self, parts: list[tuple[int, int, list[int]]]) -> list[np.ndarray]:
        """Compute these tokens of each sequence from this position on. Gives the logits after each part."""
        batch, row, lasts = self._batch, 0, []
        for sequence, position, tokens in parts:
            for offset, token in enumerate(tokens):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position + offset, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
            batch.logits[row - 1] = True
            lasts.append(row - 1)
        batch.n_tokens = row
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = (
            ctypes.cast(api.llama_get_logits_ith(self._context, at), ctypes.POINTER(ctypes.c_float)) for at in lasts
        )
        return [np.ctypeslib.as_array(each, (self._vocab_size,)) for each in logits]

    def fill(self, tokens: list[int]) -> None:
        """Give every sequence a copy of these tokens' entries, each in its own memory."""
        api.llama_memory_clear(self.memory, False)
        for start in range(0, len(tokens), BATCH):
            self.decode([(0, start, tokens[start : start + BATCH])])
        for sequence in range(1, self.sequences):
            api.llama_memory_seq_cp(self.memory, 0, sequence, -1, -1)
        self.decode([(0, len(tokens), [0])])  # the copies are made by the next call

    def forget(self, sequence: int, start: int, stop: int = -1) -> None:
        api.llama_memory_seq_rm(self.memory, sequence, start, stop)


@dataclass
class Sequence:
    """What one of llama.cpp's sequences holds, and what it has yet to compute. Every drop must come with a repos."""

    llama: Llama
    number: int
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    applied: list[Operation] = field(default_factory=list)
    coming: list[Operation] = field(default_factory=list)

    def begin(self, history: History) -> int:
        """Keep what this history shares with the last. Gives how many tokens are left to compute."""
        most = min(self.computed, len(history) - 1)
        shared = int(np.append(history.tokens[:most] != self.tokens[:most], True).argmax())
        if self.applied and (
            self.applied[-1].at > shared or [*history.operations[: len(self.applied)]] != self.applied
        ):
            shared, self.applied = min(shared, *(start for start, _ in self._dropped())), []
        self.llama.forget(self.number, self._position(shared))
        self.tokens, self.computed, self.coming = (
            history.tokens.tolist(),
            shared,
            [*history.operations[len(self.applied) :]],
        )
        return len(history) - shared

    def next_part(self, most: int) -> tuple[int, int, list[int]]:
        while self.coming and self.coming[0].at <= self.computed:
            if isinstance(operation := self.coming.pop(0), Drop):
                for start, stop in reversed(operation.spans):
                    first = self._position(start)
                    self.llama.forget(self.number, first, first + stop - start)
                    api.llama_memory_seq_add(self.llama.memory, self.number, first + stop - start, -1, start - stop)
            self.applied.append(operation)
        start, stop = self.computed, self.coming[0].at if self.coming else len(self.tokens)
        self.computed = min(stop, start + most)
        return self.number, self._position(start), self.tokens[start : self.computed]

    def _dropped(self) -> list[tuple[int, int]]:
        return [span for operation in self.applied if isinstance(operation, Drop) for span in operation.spans]

    def _position(self, index: int) -> int:
        return index - sum(stop - start for start, stop in self._dropped() if stop <= index)


@dataclass
class _Request:
    sequence: Sequence
    history: History
    max_tokens: int
    over: threading.Event
    future: Future[Answer] = field(default_factory=Future)
    computed: int = 0
    times: list[float] = field(default_factory=list)


@contextmanager
def asking(llama: Llama, history_of: Callable[[Call], History]) -> Iterator[Ask]:
    """Each thread that asks has a sequence of its own."""
    inbox, own = queue.Queue[_Request | None](), threading.local()
    free = [Sequence(llama, number) for number in range(llama.sequences)]

    def ask(call: Call, over: threading.Event) -> Answer:
        own.sequence = getattr(own, "sequence", None) or free.pop()
        inbox.put(request := _Request(own.sequence, history_of(call), call.max_tokens, over))
        return request.future.result()

    (loop := threading.Thread(target=_serve, args=(llama, inbox))).start()
    try:
        yield ask
    finally:
        inbox.put(None)
        loop.join()


def _serve(llama: Llama, inbox: "queue.Queue[_Request | None]") -> None:
    running, answered = list[_Request](), 0
    while True:
        with suppress(queue.Empty):
            while request := inbox.get(timeout=_GATHER * (answered > 0) if running else None):
                request.computed, answered = request.sequence.begin(request.history), answered - 1
                running.append(request)
            return
        running.sort(key=lambda request: request.sequence.number)  # or llama.cpp splits the batch
        try:
            logits = llama.decode([request.sequence.next_part(BATCH // len(running)) for request in running])
        except RuntimeError as error:
            for request in running:
                request.future.set_exception(error)
        else:
            for request, row in zip(running, logits, strict=True):
                if request.sequence.computed == len(request.sequence.tokens):
                    request.sequence.tokens.append(int(row.argmax()))
                    request.times.append(time.perf_counter())
                if len(request.times) == request.max_tokens or request.over.is_set():
                    request.future.set_result(
                        Answer(min(request.times, default=0), len(request.times), request.computed)
                    )
        left = [request for request in running if not request.future.done()]
        running, answered = left, len(running) - len(left)
