"""What each option of a chat request costs over HTTP, against a plain request in the same run.

python benchmarks/request_fields.py
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import akvjax as akv
from benchmarks.ours import MODEL, client_of

ROUNDS, CLIENTS = 3, (1, 8, 64)
# No reply of this length completes it, so every case makes the same number of tokens.
LINES = {"type": "array", "items": {"type": "string"}, "minItems": 64}
SCHEMA = {"type": "object", "properties": {"lines": LINES}, "required": ["lines"]}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
CASES = {
    "plain": {},
    "temperature 1": {"temperature": 1},
    "the same, with `top_p` 0.9": {"temperature": 1, "top_p": 0.9},
    "five log-probabilities a token": {"logprobs": True, "top_logprobs": 5},
    "streamed, with calls parsed": {"stream": True, "tools": TOOLS},
    "all three penalties": {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    "a JSON schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "poem", "schema": SCHEMA}}},
    "a required call": {"tools": TOOLS, "tool_choice": "required"},
}


def rate(client: httpx.Client, fields: dict, clients: int, tokens: int = 32) -> float:
    """Tokens a second, once the prompts are cached."""

    def ask(number: int) -> None:
        messages = [{"role": "user", "content": f"Write a poem about the number {number}."}]
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **fields}
        assert '"length"' in client.post("/chat/completions", json=body).text

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(ask, range(clients)))
    return clients * tokens / (time.perf_counter() - start)


def main() -> None:
    with client_of(akv.Engine(MODEL, max_total_tokens=16384, max_running_requests=max(CLIENTS))) as client:
        for case in CASES.values():
            rate(client, case, max(CLIENTS), tokens=1)
        rounds = [[[rate(client, case, n) for case in CASES.values()] for n in CLIENTS] for _ in range(ROUNDS)]
    print("| request |", *(f"{n} at once | ratio |" for n in CLIENTS), "\n|---|" + "--:|--:|" * len(CLIENTS))
    rates, ratios = np.median(rounds, axis=0).T, np.median(rounds / np.array(rounds)[..., :1], axis=0).T
    for name, *figures in zip(CASES, rates, ratios, strict=True):
        print(f"| {name} |", *(f"{own:,.0f} | {ratio:.2f} |" for own, ratio in zip(*figures, strict=True)))


if __name__ == "__main__":
    main()
