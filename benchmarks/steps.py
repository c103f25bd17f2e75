"""A model's steps through `Engine`, against what the machine can do at best, and decode over shifted runs.

python benchmarks/steps.py [MODEL]
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import akvjax as akv
from akvjax.cache.history import Edit
from akvjax.models.capacity import weight_bytes
from benchmarks.ceilings import ceilings
from benchmarks.ours import GREEDY, MODEL, random_ids, step_seconds, timed

PROMPT, RUNS = 300, 100


def surviving_runs(random: np.random.Generator, shortest: int, longest: int) -> akv.History:
    """Nine tenths are dropped, and each run that is left has its own shift."""
    edits, at = [], 0
    for length in random.integers(shortest, longest + 1, RUNS).tolist():
        edits.append(Edit(at + 10 * length, [(at + length, at + 10 * length)], repos=True))
        at += 10 * length
    return akv.History().extend(random_ids(random, at + 1), edits)


def against_ceilings(engine: akv.Engine, rounds: int, random: np.random.Generator) -> None:
    def prompts(count: int, length: int) -> list[akv.History]:
        return [akv.History().append(random_ids(random, length)) for _ in range(count)]

    def once() -> tuple[float, ...]:
        prefill = PROMPT / timed(partial(engine.generate, prompts(1, PROMPT), GREEDY))
        alone, eight = (batch / step_seconds(engine, prompts(batch, 50)) for batch in (1, 8))
        reading, arithmetic = ceilings().values()
        return prefill, alone, eight, reading, arithmetic, alone * weight_bytes(engine.config) / 1e9 / reading

    prefill, alone, eight, reading, arithmetic, share = np.median([once() for _ in range(rounds)], axis=0)
    print(f"The machine: {reading:.0f} GB/s, and {arithmetic:.0f} GFLOP/s in float32")
    print(f"Tokens a second: prefill of {PROMPT}, {prefill:,.0f}; decode, {alone:.1f} alone and {eight:.0f} at batch 8")
    print(f"A decode alone reads its weights at {share:.0%} of the bandwidth", flush=True)


def against_a_fresh_cache(engine: akv.Engine, rounds: int, random: np.random.Generator) -> None:
    for lengths in (4, 12), (10, 50):
        shifted = surviving_runs(random, *lengths)
        sides = shifted, akv.History().append(random_ids(random, shifted.active_tokens))
        for batch in 1, 8:
            times = [[step_seconds(engine, [history] * batch) for history in sides] for _ in range(rounds)]
            name = (
                f"{RUNS} runs of {lengths[0]} to {lengths[1]} tokens, {shifted.active_tokens:,} in all, batch {batch}"
            )
            print(f"{name}: {median(ours / fresh for ours, fresh in times):.2f}× a fresh cache's time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--only", choices=("ceilings", "runs"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    engine = akv.Engine(options.model, max_total_tokens=2**14, max_running_requests=8)
    for name, compare in ("ceilings", against_ceilings), ("runs", against_a_fresh_cache):
        if options.only in (None, name):
            compare(engine, options.rounds, np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
