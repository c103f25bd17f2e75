"""Replay research agents on `Engine`, with a rolling drop and with the paper's baselines, against the H100's targets.

It needs no network, weights or web packages, and ends within eight minutes. docs/benchmarks.md has the method.
"""

import argparse
import sys
import zlib
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs with nothing installed

import akvjax as akv
from akvjax.bench import driver, local, sweep
from akvjax.bench.modes import MODES, Call
from akvjax.bench.workload import CALL_TOKENS, Workload
from akvjax.cache.history import Edit
from benchmarks import harness, whole_model
from benchmarks.harness import Group
from benchmarks.report import Figures, Rows, Target, other_device

SCALE, TINY_SCALE = 1 / 4, 1 / 64
THROUGHPUT = "output_tokens_per_second"


def row_name(mode: str, concurrency: int) -> str:
    return f"{mode}, concurrency {concurrency}"


def at_their_best(baseline: str, unit: str, levels: list[int], rows: Rows) -> Figures:
    """How many times better dropping is, with each mode at the concurrency that gives it the most throughput.

    Only levels that both completed count, so that a run which the budget cut short favours neither.
    """
    modes = "drop", baseline
    levels = [n for n in levels if all(THROUGHPUT in rows.get(row_name(mode, n), ()) for mode in modes)]
    if not levels:
        raise KeyError(baseline)
    best = {mode: max((rows[row_name(mode, n)][THROUGHPUT], n) for n in levels)[1] for mode in modes}
    ours, theirs = (rows[row_name(mode, n)][unit] for mode, n in best.items())
    ratio = ours / theirs if unit == THROUGHPUT else theirs / ours
    return {"ratio": ratio} | {f"{mode} at": n for mode, n in best.items()} | {"best of": sorted(levels)}


def targets(levels: list[int]) -> list[Target]:
    return [
        Target("drop's throughput, against trim's", 2.0, partial(at_their_best, "trim", THROUGHPUT, levels)),
        Target("drop's throughput, against summary's", 1.18, partial(at_their_best, "summary", THROUGHPUT, levels)),
        Target("drop's P95 latency, against summary's", 1.51, partial(at_their_best, "summary", "p95_latency", levels)),
    ]


def unlike(options: argparse.Namespace, rows: Rows) -> str:
    if options.tiny:
        return "the sizes are tiny"
    if (model := whole_model.label(options)) != whole_model.TARGET_MODEL:
        return f"the model is {model}, not {whole_model.TARGET_MODEL}"
    return other_device(rows)


@lru_cache(2**14)
def _ids(text: str, vocab_size: int) -> np.ndarray:
    return np.array([zlib.crc32(word.encode()) % vocab_size for word in text.split()], np.int32)


def history_of(vocab_size: int, call: Call) -> akv.History:
    """In place of a tokenizer and a template: a token for each message's role and for each word."""
    texts = [f"{m['role']} {m['content']}" + " call" * CALL_TOKENS * ("tool_calls" in m) for m in call.messages]
    parts = [_ids(text, vocab_size) for text in (*texts, "assistant")]
    spans = list(pairwise([0, *accumulate(map(len, parts))]))
    edits = [Edit(spans[one["after"]][1], [spans[at] for at in one["drop"]], one["reposition"]) for one in call.cache]
    return akv.History().extend(np.concatenate(parts), edits)


def play(workload: Workload, mode: str, concurrency: int, stretches: int, engine: akv.Engine) -> Figures:
    with local.asking(engine, partial(history_of, engine.config.vocab_size)) as ask:
        figures = driver.play(ask, workload, mode, concurrency, stretches)._asdict()
    return {name: figure for name, figure in figures.items() if name not in ("mode", "concurrency")}


def main() -> int:
    parser = harness.command_line(__doc__, "replay.json")
    whole_model.add_options(parser)
    add, paper = parser.add_argument, Workload().scaled(16)
    add("--modes", nargs="+", choices=MODES, default=["drop", "summary", "trim"])
    add("--concurrency", nargs="+", type=int, default=[18, 30, 6], help="in the order in which they run (18 30 6)")
    add("--stretches", type=int, default=6, help="the agents that share a conversation's turns (6)")
    add("--summary-at", type=int, default=paper.summary_at, metavar="TOKENS", help="at the paper's scale (48000)")
    add("--summary-tokens", type=int, default=paper.summary, metavar="TOKENS", help="at the paper's scale (2048)")
    add("--seed", type=int, default=paper.seed)
    options = parser.parse_args()
    workload = replace(paper, summary_at=options.summary_at, summary=options.summary_tokens, seed=options.seed)
    workload, levels = workload.scaled(TINY_SCALE if options.tiny else SCALE), options.concurrency
    try:
        sweep.planned(workload, options.modes, levels, options.stretches)
    except ValueError as error:
        parser.error(str(error))
    rows = {
        row_name(mode, concurrency): partial(play, workload, mode, concurrency, options.stretches)
        for concurrency in levels
        for mode in options.modes
    }
    # A row's length depends on the options and the device, so a hang is told by its share of the budget.
    start = partial(whole_model.start, options, max(levels))
    group = Group("start the engine", start, rows, start_limit=300, row_limit=options.budget / 2)
    return harness.run([group], targets(levels), partial(unlike, options), options)


if __name__ == "__main__":
    sys.exit(main())
