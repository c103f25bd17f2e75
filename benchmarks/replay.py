"""Replay research agents on `Engine`, with a rolling drop and with the paper's baselines, against the H100's targets.

It needs no network, weights or web packages, and ends within eight minutes. docs/benchmarks.md has the method.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs with nothing installed

from benchmarks import driver, harness, whole_model
from benchmarks.harness import Group
from benchmarks.report import Figures, Rows, Target, other_device
from benchmarks.workload import MODES, Workload

SCALE, TINY_SCALE = 1 / 4, 1 / 64
THROUGHPUT = "output tokens/s"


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
        Target("drop's P95 latency, against summary's", 1.51, partial(at_their_best, "summary", "P95 s", levels)),
    ]


def unlike(options: argparse.Namespace, rows: Rows) -> str:
    if options.tiny:
        return "the sizes are tiny"
    if (model := whole_model.label(options)) != whole_model.TARGET_MODEL:
        return f"the model is {model}, not {whole_model.TARGET_MODEL}"
    return other_device(rows)


def main() -> int:
    parser = harness.command_line(__doc__, "replay.json")
    whole_model.add_options(parser)
    add, paper = parser.add_argument, Workload()
    add("--modes", nargs="+", choices=MODES, default=["drop", "summary", "trim"])
    add("--concurrency", nargs="+", type=int, default=[18, 30, 6], help="in the order in which they run (18 30 6)")
    add("--stretches", type=int, default=6, help="the agents that share a conversation's 36 turns (6)")
    add("--summary-at", type=int, default=paper.summary_at, metavar="TOKENS", help="at the paper's scale (48000)")
    add("--summary-tokens", type=int, default=paper.summary, metavar="TOKENS", help="at the paper's scale (2048)")
    add("--seed", type=int, default=paper.seed)
    options = parser.parse_args()
    workload = replace(paper, summary_at=options.summary_at, summary=options.summary_tokens, seed=options.seed)
    workload, levels = workload.scaled(TINY_SCALE if options.tiny else SCALE), options.concurrency
    try:
        for concurrency in levels:
            driver.require_even(workload, concurrency, options.stretches)
    except ValueError as error:
        parser.error(str(error))
    rows = {
        row_name(mode, concurrency): partial(driver.play, workload, MODES[mode], concurrency, options.stretches)
        for concurrency in levels
        for mode in options.modes
    }
    # A row's length depends on the options and the device, so a hang is told by its share of the budget.
    start = partial(whole_model.start, options, max(levels))
    group = Group("start the engine", start, rows, start_limit=300, row_limit=options.budget / 2)
    return harness.run([group], targets(levels), partial(unlike, options), options)


if __name__ == "__main__":
    sys.exit(main())
