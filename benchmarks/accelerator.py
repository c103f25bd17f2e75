"""A published model's dimensions, with random weights, through `Engine` on one card. It needs no network.

`--layers` shortens the model, for one that needs several cards or to try the script on a CPU.
"""

import argparse
import json
import time

import jax
import numpy as np
import presets

import akvjax as akv
from akvjax.models.capacity import take_most_of_each_card

CONTEXT, STEPS, PROMPT = 1024, 100, 8192


def histories(count: int, length: int) -> list[akv.History]:
    return [akv.History().append(np.random.default_rng(seed).integers(0, 100_000, length)) for seed in range(count)]


def decode_ms(engine: akv.Engine, concurrency: int) -> float:
    """From one token to the next, once every request is decoding. Tokens are drawn, so that routing varies."""
    counts = [0] * concurrency

    def submit(number: int, history: akv.History) -> object:
        def count(_: object) -> None:
            counts[number] += 1

        return engine.submit(history, akv.Sampling(max_tokens=4 * STEPS, seed=number, ignore_eos=True), count)

    futures = [submit(*numbered) for numbered in enumerate(histories(concurrency, CONTEXT))]
    while min(counts) < 5:
        engine.step()
    start, before = time.perf_counter(), sum(counts)
    for _ in range(STEPS):
        engine.step()
    elapsed, made = time.perf_counter() - start, sum(counts) - before
    for future in futures:
        future.cancel()
    while engine.step():
        pass
    return 1e3 * elapsed * concurrency / made


def prefill_rate(engine: akv.Engine) -> float:
    engine.flush()
    (history,), start = histories(1, PROMPT), time.perf_counter()
    engine.generate(history, akv.Sampling(max_tokens=1))
    return PROMPT / (time.perf_counter() - start)


def main() -> akv.Engine:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=presets.PRESETS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--attention-backend", default="auto")
    options = parser.parse_args()
    take_most_of_each_card()  # as `akvjax serve` does

    def report(**figures: object) -> None:
        print(json.dumps({"model": options.model, **figures}), flush=True)

    folder = presets.folder(options.model, **({"num_hidden_layers": options.layers} if options.layers else {}))
    start = time.perf_counter()
    engine = akv.Engine(folder, load_format="dummy", attention_backend=options.attention_backend)
    device = jax.devices()[0]
    report(device=device.device_kind, backend=engine.backend, layers=engine.config.layers)
    report(ready_s=round(time.perf_counter() - start), slots=engine.max_total_tokens)
    for concurrency in 1, 4, 32:
        report(concurrency=concurrency, ms_a_token=round(decode_ms(engine, concurrency), 2))
    report(prefill_tokens_a_second=round(np.median([prefill_rate(engine) for _ in range(3)])))
    report(peak_gb=round((device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9, 1))
    return engine


if __name__ == "__main__":
    main()
