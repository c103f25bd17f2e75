"""What each option of a chat request costs over HTTP, against a plain request in the same run.

python benchmarks/request_fields.py
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx

import akvjax as akv
from akvjax.serving.app import make_app
from akvjax.serving.server import listening

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS, TOKENS = 5, 64
# No reply of this length completes it, so every case makes the same number of tokens.
LINES = {"type": "array", "items": {"type": "string"}, "minItems": 64}
SCHEMA = {"type": "object", "properties": {"lines": LINES}, "required": ["lines"]}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
CASES = {
    "plain": {},
    "streamed, with calls parsed": {"stream": True, "tools": TOOLS},
    "all three penalties": {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    "a JSON schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "poem", "schema": SCHEMA}}},
    "a required call": {"tools": TOOLS, "tool_choice": "required"},
}


def rate(client: httpx.Client, fields: dict, clients: int) -> float:
    """Tokens a second, once the prompts are cached."""

    def ask(number: int) -> None:
        messages = [{"role": "user", "content": f"Write a poem about the number {number}."}]
        body = {"messages": messages, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, **fields}
        assert '"length"' in client.post("/v1/chat/completions", json=body).text

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(ask, range(clients)))
    return clients * TOKENS / (time.perf_counter() - start)


def main() -> None:
    app, engine, stop = make_app(), akv.Engine(MODEL, max_total_tokens=16384), threading.Event()
    app.state.service = akv.Service(engine, akv.ChatTemplate(MODEL))
    (loop := threading.Thread(target=engine.run, args=(stop,))).start()
    try:
        with listening(app, "127.0.0.1", 0) as url, httpx.Client(base_url=url, timeout=600) as client:
            rounds = [[[rate(client, case, n) for n in (1, 8)] for case in CASES.values()] for _ in range(1 + ROUNDS)]
    finally:
        stop.set()
        loop.join()
    print("| request | 1 client | ratio | 8 clients | ratio |\n|---|--:|--:|--:|--:|")
    for case, name in enumerate(CASES):
        rates = ([[each[row][n] for each in rounds[1:]] for row in (case, 0)] for n in (0, 1))
        print(f"| {name} |", *(f"{median(own):,.0f} | {median(own) / median(plain):.2f} |" for own, plain in rates))


if __name__ == "__main__":
    main()
