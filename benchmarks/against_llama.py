"""akvjax against llama.cpp on a CPU: prefill, decode and the agent replay, with the machine's ceilings beside them.

The two take turns, and llama.cpp is judged at its best settings for each row. Run it with nothing else running.
It needs the `peers` extra.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import akvjax as akv
from akvjax.bench import Run, Workload, driver, local, measure, modes
from akvjax.models.capacity import weight_bytes
from akvjax.study.figures import panels
from benchmarks import llama, ours
from benchmarks.ceilings import ceilings
from benchmarks.llama import Llama, Settings
from benchmarks.ours import GREEDY, STEPS, random_ids, timed

SETTINGS = [Settings(*each) for each in product(("BF16", "F16"), (True, False))]
PROMPT, AGENTS = 512, 4
ROWS = [(0, 0), (1, 128), (8, 128), (0, 4096), (1, 4096), (8, 4096)]
"""The batch that is decoded, or 0 for a prefill of `PROMPT`, and the context that is already there."""


def their_seconds(peer: Llama, batch: int, depth: int, random: np.random.Generator) -> float:
    for sequence in range(peer.sequences):
        peer.forget(sequence, depth)
    if not batch:
        return timed(partial(peer.decode, [(0, depth, random_ids(random, PROMPT))])) / PROMPT

    def decode() -> None:
        tokens = random_ids(random, batch)
        for position in range(depth, depth + STEPS):
            logits = peer.decode([(sequence, position, [token]) for sequence, token in enumerate(tokens)])
            tokens = [int(row.argmax()) for row in logits]

    return timed(decode) / STEPS / batch


def our_seconds(engine: akv.Engine, contexts: list[akv.History], batch: int, random: np.random.Generator) -> float:
    if batch:
        return ours.step_seconds(engine, contexts[:batch]) / batch
    return timed(partial(engine.generate, contexts[0].append(random_ids(random, PROMPT)), GREEDY)) / PROMPT


def compare_steps(model: str, files: dict[str, Path], rounds: int, random: np.random.Generator) -> list[dict]:
    """Tokens a second: the median of the rounds, in each of which every side has a turn."""
    engine, most, results = akv.Engine(model), max(ROWS)[0], []
    with ExitStack() as stack:
        slots = max(depth for _, depth in ROWS) + PROMPT
        peers = {each: stack.enter_context(closing(Llama(files[each.weights], each, most, slots))) for each in SETTINGS}
        contexts = [akv.History()] * most
        for batch, depth in ROWS:
            if depth != len(contexts[0]):
                contexts = [akv.History().append(random_ids(random, depth)) for _ in range(most)]
                engine.generate(contexts, GREEDY)
                for peer in peers.values():
                    peer.fill(contexts[0].tokens.tolist())
            sides = {str(each): partial(their_seconds, peer, batch, depth) for each, peer in peers.items()}
            sides["akvjax"] = partial(our_seconds, engine, contexts, batch)
            times = [[side(random) for side in sides.values()] for _ in range(rounds)]
            rates = dict(zip(sides, (1 / median(each) for each in zip(*times, strict=True)), strict=True))
            name = f"decode, batch {batch}, after {depth:,}" if batch else f"prefill of {PROMPT}, after {depth:,}"
            results.append({"row": name, "akvjax": rates.pop("akvjax"), "llama.cpp": rates})
            if batch == 1:
                slot = 4 * engine.config.layers * engine.config.kv_heads * engine.config.head_dim
                results[-1]["GB/s"] = (weight_bytes(engine.config) + depth * slot) * results[-1]["akvjax"] / 1e9
            best, mine = max(rates, key=rates.get), results[-1]["akvjax"]
            read = f", reading {results[-1]['GB/s']:.1f} GB/s" if batch == 1 else ""
            print(f"{name}: {mine:.0f} against {rates[best]:.0f} ({best}), {mine / rates[best]:.2f}×{read}", flush=True)
    return results


def compare_replays(
    model: str, files: dict[str, Path], workload: Workload, tried: list[Settings]
) -> dict[str, list[dict]]:
    """akvjax plays over HTTP before and after each of llama.cpp's settings."""
    history_of, runs = partial(local.history_by, akv.ChatTemplate(model)), dict[str, list[dict]]()
    # llama.cpp reads its cache's holes too, so it is given no more room than the conversations need.
    lasts = ([*modes.turns(workload, workload.conversation(n), "drop", "0" * 8)][-1][0] for n in range(AGENTS))
    slots = max(history_of(call).peak_position + call.max_tokens for call in lasts)

    def record(name: str, run: Run) -> None:
        runs.setdefault(name, []).append(run._asdict())
        figures = f"{run.output_tokens_per_second:.1f} output tokens/s, P95 {run.p95_latency:.2f} s"
        print(f"replay, {name}: {figures}, {run.computed_tokens:,} tokens computed", flush=True)

    with ours.serving(model) as server:
        for settings in (*tried, None):
            record("akvjax", *measure(server.url, workload, modes="drop", concurrency=AGENTS).runs)
            if settings:
                with (
                    closing(Llama(files[settings.weights], settings, AGENTS, slots)) as peer,
                    llama.asking(peer, history_of) as ask,
                ):
                    record(str(settings), driver.play(ask, workload, "drop", AGENTS))
    return runs


def headline(results: dict) -> dict[str, tuple[float, float]]:
    """akvjax's figure and llama.cpp's best, as rates."""
    pairs = {}
    if runs := dict(results.get("replay", {})):
        mine, theirs = runs.pop("akvjax"), [run for (run,) in runs.values()]
        for name, rate in (
            ("agent replay, throughput", lambda run: run["output_tokens_per_second"]),
            ("agent replay, P95 latency", lambda run: 1 / run["p95_latency"]),
        ):
            pairs[name] = median(map(rate, mine)), max(map(rate, theirs))
    return pairs | {row["row"]: (row["akvjax"], max(row["llama.cpp"].values())) for row in results.get("steps", ())}


def plot(results: dict, path: Path) -> None:
    ratios = {name: mine / theirs for name, (mine, theirs) in headline(results).items()}
    figure, (axis,) = panels(width=7, height=3.2)
    bars = axis.barh(list(ratios), list(ratios.values()), color=["C0" if "replay" in n else "C7" for n in ratios])
    axis.bar_label(bars, fmt="%.1f×", padding=3)
    axis.axvline(1, color="black", linewidth=0.8)
    axis.set(xlabel="akvjax's speed, as a multiple of llama.cpp's at its best settings")
    axis.invert_yaxis()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=ours.MODEL, help="of the Llama family")
    parser.add_argument("--only", choices=("steps", "replay"))
    parser.add_argument("--rounds", type=int, default=3, help="of each step (3)")
    parser.add_argument("--every-setting", action="store_true", help="replay without flash attention too")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default="against_llama.json")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    results: dict = {"model": options.model, "seed": options.seed, "ceilings": ceilings()}
    print(*(f"{figure:.0f} {unit}" for unit, figure in results["ceilings"].items()), sep=", ", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        files = {kind: llama.convert(options.model, kind, Path(folder, kind)) for kind in ("BF16", "F16")}
        if options.only != "replay":
            results["steps"] = compare_steps(options.model, files, options.rounds, np.random.default_rng(options.seed))
        if options.only != "steps":
            tried = [each for each in SETTINGS if each.flash or options.every_setting]
            results["replay"] = compare_replays(options.model, files, Workload(seed=options.seed), tried)
    options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(*(f"{name}: {mine / theirs:.2f}×" for name, (mine, theirs) in headline(results).items()), sep="\n")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
