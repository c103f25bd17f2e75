"""How far each pool dtype moves a model's log-probabilities, against a float32 pool, during a rolling drop.

The text is Python's own help on compound statements. Every 16 tokens, each engine gives its likeliest next ones.
"""

import sys
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np

import akvjax as akv

TURN, KEPT, EVERY, TOKENS = 256, 6, 16, 4096


def histories(ids: list[int]) -> Iterator[akv.History]:
    history = akv.History()
    for start in range(0, TOKENS, EVERY):
        if start % TURN == 0 and start > KEPT * TURN:
            history = history.drop(range(max(start - (KEPT + 1) * TURN, 1), start - KEPT * TURN)).repos()
        history = history.append(ids[start : start + EVERY])
        yield history


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    ids, exact = akv.ChatTemplate(model).tokenizer.encode(topics["compound"]).ids, None
    print("| pool | median | 99th percentile | largest | same likeliest token |\n|---|--:|--:|--:|--:|")
    for dtype in "float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2":
        engine = akv.Engine(model, kv_cache_dtype=dtype, max_total_tokens=2 * TOKENS, max_running_requests=1)
        sampling = akv.Sampling(max_tokens=1, temperature=0, top_logprobs=20, ignore_eos=True)
        tops = [engine.generate(history, sampling).tokens[0].top for history in histories(ids)]
        exact = exact or tops
        # The error in the exact run's likeliest token. If it has left the twenty, the twentieth bounds it from below.
        errors = [
            abs(dict(top).get(best[0][0], top[-1][1]) - best[0][1]) for top, best in zip(tops, exact, strict=True)
        ]
        same = np.mean([top[0][0] == best[0][0] for top, best in zip(tops, exact, strict=True)])
        print(f"| `{dtype}` | {' | '.join(f'{x:.2g}' for x in np.percentile(errors, [50, 99, 100]))} | {same:.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
