"""Check this device's kernels against the reference, then time them and a whole model against the H100's targets.

It needs no network, weights or web packages, and ends within eight minutes. docs/benchmarks.md has the method.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs with nothing installed

from benchmarks import harness, peers, whole_model
from benchmarks.attention import Bench, attend, check
from benchmarks.cases import K, Layer, Requests, plain, rolling_drop, surviving_runs
from benchmarks.harness import Group
from benchmarks.report import Figures, Rows, Target, other_device

SGLANG_MS = 7.19
"""A token of Qwen3-8B at concurrency 4, with SGLang 0.5.3 on an H100, as GPUStack's performance lab published it."""
EXPERTS = {"16 bits": "qwen3-30b-a3b", "FP8": "minimax-m2.7", "MXFP4": "gpt-oss-20b"}
LENGTHS = 8, 32, 128
"""Of the decodes that have a target, in K."""


def groups(options: argparse.Namespace) -> list[Group]:
    """The checks, then all that a target needs, then the rest as far as the budget reaches."""
    tiny = options.tiny
    k, runs, shrink = (8, 3, 8) if tiny else (K, 100, 1)
    qwen = Layer(4, 2, 64) if tiny else Layer()
    eight_bit, gpt_oss = replace(qwen, pool="float8_e4m3fn"), replace(qwen, heads=2 * qwen.heads, dim=64, sinks=True)
    windowed, minimax = (
        replace(gpt_oss, window=128),
        replace(qwen, heads=6 * qwen.kv_heads, pool="bfloat16", rotary=0.5),
    )

    def decode(*lengths: int) -> Requests:
        return tuple((plain(length * k), 1) for length in lengths)

    shifted, prefill, turn = surviving_runs(runs), ((plain(8 * k), 8 * k),), ((plain(32 * k), k // 4),)
    restore = ((rolling_drop(96 * k, 1 if tiny else 12, shrink), 96 * k),)
    mixed = (shifted, 1), (plain(9 * k), 1), (plain(4 * k), k // 8), (rolling_drop(4 * k, 0, shrink**2), 4 * k)
    formats = {"16 bits": qwen, "8 bits": eight_bit, "gpt-oss window": windowed, "MiniMax in bfloat16": minimax}

    kernels = {f"check attention, {name}": partial(check, layer, mixed) for name, layer in formats.items()}
    kernels |= {f"check experts, {name}": partial(whole_model.check_experts, EXPERTS[name], tiny) for name in EXPERTS}
    as_a800 = {f"as an A800, {name}": row for name, row in kernels.items()}
    kernels |= {"copy": peers.copy} | {f"decode {n}K": partial(attend, qwen, decode(n)) for n in LENGTHS}
    kernels |= {
        "decode 4 x 100 shifted runs": partial(attend, qwen, ((shifted, 1),) * 4),
        "decode 4 x as many fresh tokens": partial(attend, qwen, ((plain(shifted.active_tokens), 1),) * 4),
        # These share the compiled program of those above, so here they cost almost nothing.
        "decode 1K": partial(attend, qwen, decode(1)),
        "decode 8 x 16K": partial(attend, qwen, decode(*[16] * 8)),
        "decode of 8 lengths, 2K to 64K": partial(attend, qwen, decode(2, 3, 5, 8, 13, 21, 34, 64)),
        "prefill 8K": partial(attend, qwen, prefill),
        "prefill 8K, cuDNN": partial(peers.cudnn, qwen, prefill),
        "restore 96K": partial(attend, qwen, restore),
        "restore 96K, a pass for each segment": partial(attend, qwen, restore, by_segment=True),
    }

    model, steps = whole_model.label(options), 10 if tiny else 100
    engine = {f"{model}, concurrency {n}": partial(whole_model.decode, n, k, steps) for n in (4, 1, 32)}
    engine[f"{model}, prompt of 8K"] = partial(whole_model.prefill, 8 * k)

    more = {f"decode {n}K, cuDNN": partial(peers.cudnn, qwen, decode(n)) for n in LENGTHS}
    more |= {f"decode {n}K, jax's paged_attention": partial(peers.pallas, qwen, decode(n)) for n in LENGTHS}
    more |= {
        "decode 128K, 8 bits": partial(attend, eight_bit, decode(128)),
        "decode 128K, gpt-oss": partial(attend, gpt_oss, decode(128)),
        "prefill 256 of 32K": partial(attend, qwen, turn),
        "prefill 256 of 32K, cuDNN": partial(peers.cudnn, qwen, turn),
        "prefill 8K, 8 bits": partial(attend, eight_bit, prefill),
        "prefill 8K, gpt-oss": partial(attend, gpt_oss, prefill),
        "prefill 8K, gpt-oss window": partial(attend, windowed, prefill),
        "decode 128K, gpt-oss window": partial(attend, windowed, decode(128)),
        "decode 8 x 16K, cuDNN": partial(peers.cudnn, qwen, decode(*[16] * 8)),
        "decode 1K, cuDNN": partial(peers.cudnn, qwen, decode(1)),
    }

    bench, flex = partial(Bench.start, options.attention_backend, tiny), partial(peers.flex, qwen, restore)
    return [
        Group("start the kernels", bench, kernels, row_limit=90),
        Group("start the engine", partial(whole_model.start, options, 32), engine, start_limit=300),
        Group("start torch", partial(peers.start_torch, tiny), {"restore 96K, flex_attention": flex}, row_limit=120),
        Group("start as an A800", partial(Bench.start_as_a800, tiny), as_a800, row_limit=90),
        Group("start the kernels again", bench, more),
    ]


def bandwidth(row: str, rows: Rows) -> Figures:
    ours, copy = rows[row], rows["copy"]["TB/s"]
    return {"ratio": ours["TB/s"] / copy} | (
        {"kernel alone": ours["kernel TB/s"] / copy} if "kernel us" in ours else {}
    )


def speed(row: str, peer: str, rows: Rows) -> Figures:
    """How many times as fast as its peer a row is. Other projects' peers are single kernels already."""
    ours, theirs = rows[row], rows[peer]
    figures = {"ratio": theirs["us"] / ours["us"]}
    if "kernel us" in ours:
        figures["kernel alone"] = theirs.get("kernel us", theirs["us"]) / ours["kernel us"]
    return figures


def against_sglang(rows: Rows) -> Figures:
    ours = rows[f"{whole_model.TARGET_MODEL}, concurrency 4"]["ms a token"]
    return {"ratio": SGLANG_MS / ours, "ms a token": ours}


TARGETS = [
    *(Target(f"decode {n}K, against copy bandwidth", 0.85, partial(bandwidth, f"decode {n}K")) for n in LENGTHS),
    *(
        Target(f"{row}, against {against}", least, partial(speed, row, peer))
        for row, against, least, peer in (
            ("restore 96K", "flex_attention with no shifts", 1.0, "restore 96K, flex_attention"),
            ("restore 96K", "a pass for each segment", 2.0, "restore 96K, a pass for each segment"),
            ("prefill 8K", "cuDNN", 0.9, "prefill 8K, cuDNN"),
            ("decode 4 x 100 shifted runs", "a fresh cache", 1 / 1.05, "decode 4 x as many fresh tokens"),
        )
    ),
    Target(f"Qwen3-8B at concurrency 4, against SGLang's {SGLANG_MS} ms", 1.0, against_sglang),
]


def unlike(tiny: bool, rows: Rows) -> str:
    if tiny:
        return "the sizes are tiny"
    if any(name.startswith("check attention") and "failed" in figures for name, figures in rows.items()):
        return "the attention kernel failed a check"
    return other_device(rows)


def main() -> int:
    parser = harness.command_line(__doc__, "accelerator.json")
    whole_model.add_options(parser)
    options = parser.parse_args()
    return harness.run(groups(options), TARGETS, partial(unlike, options.tiny), options)


if __name__ == "__main__":
    sys.exit(main())
