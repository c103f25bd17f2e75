"""What 4 of 32 experts cost, against a dense model of the same active size. Weights are random.

Attention and the vocabulary are small, so that nearly all of a step is the MLP. Reading every expert would cost 8×.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import jax
import presets

import akvjax as akv

EXPERTS, ACTIVE, STEPS, PROMPT = 32, 4, 48, 512
Work = Callable[[], object]


def models(width: int, layers: int) -> dict[str, tuple[str, dict]]:
    shape = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": 1024, "head_dim": 64}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": ACTIVE}
    mixture = shape | {"num_experts": EXPERTS, "moe_intermediate_size": width}
    return {
        "dense": ("qwen3-8b", shape | {"intermediate_size": ACTIVE * width}),
        "experts": ("qwen3-30b-a3b", mixture),
        "FP8 experts": ("qwen3-30b-a3b", mixture | {"quantization_config": presets.FP8}),
        "MXFP4 experts": ("gpt-oss-20b", shape | {"intermediate_size": width}),
    }


def in_engine(folder: object, backend: str, dtype: str) -> tuple[Work, Work]:
    options = {"max_total_tokens": 2048, "max_running_requests": 1, "chunked_prefill_size": PROMPT}
    engine = akv.Engine(folder, dtype=dtype, load_format="dummy", attention_backend=backend, **options)

    def generate(prompt: int, tokens: int) -> None:
        engine.flush()
        # Drawn, so that each step has another token and other experts.
        engine.generate(akv.History().append(range(prompt)), akv.Sampling(max_tokens=tokens, seed=0, ignore_eos=True))

    return lambda: generate(1, STEPS), lambda: generate(PROMPT, 1)


def in_library(folder: object, _: str, dtype: str) -> tuple[Work, Work]:
    model = akv.load(folder, dtype, load_format="dummy")
    cache = akv.KVCache.empty(model.config, PROMPT)
    return (
        lambda: jax.block_until_ready([akv.append(model, cache, [token])[1] for token in range(STEPS)]),
        lambda: jax.block_until_ready(akv.append(model, cache, range(PROMPT), logits="last")),
    )


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--through", choices=("auto", "reference", "library"), default="auto", help="a back end")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--width", type=int, default=1024, help="of the residual stream and of each expert")
    parser.add_argument("--layers", type=int, default=8)
    options = parser.parse_args()
    prepare = in_library if options.through == "library" else in_engine
    works = {
        name: prepare(presets.folder(preset, **changes), options.through, options.dtype)
        for name, (preset, changes) in models(options.width, options.layers).items()
    }
    # They take turns, and the first round is not counted.
    rounds = [{name: [seconds(work) for work in both] for name, both in works.items()} for _ in range(6)][1:]
    times = {name: [statistics.median(one[name][kind] for one in rounds) for kind in (0, 1)] for name in works}
    print(f"{jax.devices()[0].device_kind}: ms for a decode step, ratio, ms for a prefill of {PROMPT}, ratio")
    for name, (decode, prefill) in times.items():
        ratios = decode / times["dense"][0], prefill / times["dense"][1]
        print(f"{name:14} {decode / STEPS * 1e3:8.2f} {ratios[0]:5.2f} {prefill * 1e3:8.1f} {ratios[1]:5.2f}")


if __name__ == "__main__":
    main()
