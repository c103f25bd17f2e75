"""The memory that each card of 80 GB needs under `akvjax serve`'s defaults. Computed from configs, not measured."""

from dataclasses import replace

import presets

from akvjax import InputError
from akvjax.attention.plan import PAGE
from akvjax.models import capacity
from akvjax.models.checkpoint import load_config
from akvjax.serving import sizing

STEP = 512, 32


def main() -> None:
    size = int(presets.CARD_BYTES * capacity.MOST_OF_A_CARD)
    card = capacity.Memory(size, size, shared=False)
    print("| model | `--tp-size` | weights, GB | a step, GB | a slot, KB | default pool, slots |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in "qwen3-30b-a3b", "gpt-oss-120b", "minimax-m2.7":
        for tp_size in 1, 2, 4, 8:
            config = replace(load_config(presets.folder(name)), tp_size=tp_size)
            dtype = sizing.pool_dtype(config, "auto")
            try:
                pool = f"{PAGE * sizing.count_pages(config, dtype, card, STEP, None, None):,}"
            except InputError:
                pool = "refused"
            sizes = capacity.weight_bytes(config) / 1e9, sizing.step_bytes(config, *STEP) / 1e9
            cells = (f"{value:.1f}" for value in (*sizes, sizing.slot_bytes(config, dtype) / 1e3))
            print(f"| {name} | {tp_size} | {' | '.join(cells)} | {pool} |")


if __name__ == "__main__":
    main()
