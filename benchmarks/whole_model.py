"""A published model's dimensions, with random weights: its experts' kernel checked, and its `Engine` timed."""

import argparse
import gc
import time
from statistics import median
from typing import Any

import jax
import numpy as np

import akvjax as akv
from akvjax.attention.backends import BACKENDS, sixteen_bits
from akvjax.models import checks
from akvjax.models.capacity import take_most_of_each_card
from akvjax.models.checkpoint import load_config
from benchmarks import presets, timing
from benchmarks.harness import Skip
from benchmarks.report import Figures

TARGET_MODEL = "qwen3-8b"


def add_options(parser: argparse.ArgumentParser) -> None:
    """The options that `start` reads, besides `--tiny`."""
    parser.add_argument("--model", choices=presets.PRESETS, default=TARGET_MODEL)
    parser.add_argument("--layers", type=int, help="shortens the model, for one that would not fit")
    parser.add_argument("--tp-size", type=int, default=1, help="the devices that the model is split over")
    parser.add_argument("--attention-backend", choices=("auto", *BACKENDS), default="auto")
    parser.add_argument("--chunked-prefill-size", type=int, help="the most tokens in a step (512)")


def label(options: argparse.Namespace) -> str:
    """`TARGET_MODEL` only for the whole of that model, on one device."""
    layers = f" of {options.layers} layers" if options.layers else ""
    return options.model + layers + (f" on {options.tp_size} devices" if options.tp_size > 1 else "")


def start(options: argparse.Namespace, requests: int) -> tuple[akv.Engine, Figures]:
    """An engine as `akvjax serve` would have it, for this many requests at once."""
    take_most_of_each_card()
    device = timing.device(small=options.tiny or bool(options.layers))
    chunk = options.chunked_prefill_size or (64 if options.tiny else 512)
    changes = (presets.TINY if options.tiny else {}) | ({"num_hidden_layers": options.layers} if options.layers else {})
    engine = akv.Engine(
        presets.folder(options.model, **changes),
        load_format="dummy",
        tp_size=options.tp_size,
        kv_cache_dtype=sixteen_bits(),
        attention_backend=options.attention_backend,
        max_running_requests=requests,
        chunked_prefill_size=chunk,
    )
    # A program is loaded onto the device when it first runs, which no row should pay for.
    once = akv.Sampling(max_tokens=1, temperature=0)
    for power in range(chunk.bit_length() + 1):
        engine.generate(_histories(engine, 1, 2**power), once)
        engine.generate(_histories(engine, min(2**power, requests), 1), once)
        engine.flush()
    gc.freeze()  # as the server does, or a full collection would stall a row
    return engine, device | {"backend": engine.backend, "slots": engine.max_total_tokens}


def decode(concurrency: int, context: int, steps: int, engine: akv.Engine) -> Figures:
    """From one token to the next, once every request is decoding. Tokens are drawn, so that routing varies."""
    engine.flush()
    made: list[list[Any]] = [[] for _ in range(concurrency)]
    futures = [
        engine.submit(history, akv.Sampling(seed=seed, ignore_eos=True), made[seed].append)
        for seed, history in enumerate(_histories(engine, concurrency, context))
    ]

    def step() -> None:
        engine.step()
        for future in futures:
            if future.done():
                raise RuntimeError(f"A request ended early, after {len(future.result().tokens)} tokens.")

    while min(map(len, made)) < 5:
        step()
    begun, before = time.perf_counter(), sum(map(len, made))
    for _ in range(steps):
        step()
    elapsed, tokens = time.perf_counter() - begun, sum(map(len, made)) - before
    for future in futures:
        future.cancel()
    while engine.step():
        pass
    return {"ms a token": 1e3 * elapsed * concurrency / tokens, "tokens/s": tokens / elapsed}


def prefill(length: int, engine: akv.Engine) -> Figures:
    """The median of three cold prompts."""

    def seconds(history: akv.History) -> float:
        engine.flush()
        begun = time.perf_counter()
        engine.generate(history, akv.Sampling(max_tokens=1))
        return time.perf_counter() - begun

    figures = {"tokens/s": length / median(map(seconds, _histories(engine, 3, length)))}
    stats = jax.devices()[0].memory_stats()
    return figures | ({"peak GB": stats["peak_bytes_in_use"] / 1e9} if stats else {})


def check_experts(preset: str, tiny: bool, _: object) -> Figures:
    """The grouped product, in the format and at the sizes of this preset's experts."""
    if (platform := jax.default_backend()) == "gpu":
        from akvjax.models.packed_gpu import pack
    elif platform == "cpu":
        from akvjax.models.packed_cpu import packer

        pack = packer()
    else:
        raise Skip(f"experts have no kernel on a {platform.upper()}")
    checks.check_experts(load_config(presets.folder(preset, **(presets.TINY if tiny else {}))), pack)
    return {"equals the reference": True}


def _histories(engine: akv.Engine, count: int, length: int) -> list[akv.History]:
    ids = np.random.default_rng(0).integers(0, engine.config.vocab_size, (count, length))
    return [akv.History().append(row) for row in ids]
