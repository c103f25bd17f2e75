"""How long a chat request takes to become a `History`, against one plain `apply_chat_template` of the same messages.

    python benchmarks/host_work.py [TEMPLATE.jinja ...]

The tokenizer is SmolLM2's, with each template's control tokens added. With no argument, so is the template.
"""

import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import akvjax as akv
from akvjax.serving.planning import plan_chat
from akvjax.serving.schema import ChatRequest
from benchmarks.ours import MODEL, narrow_engine

ROUNDS = 5
CONTROL_TOKEN = re.compile(r"<\|\w+\|>|</?(?:think|tool_response|(?:minimax:)?tool_call)>|\]~!b\[|\]~b\]|\[e~\[")
TOOLS = [
    {"type": "function", "function": {"name": "search", "description": "Searches.", "parameters": {"type": "object"}}}
]
PROSE = " ".join(" ".join(topics.values()).split())


def conversation(count: int, seed: int) -> list[dict]:
    """An agent's messages, of about 500 tokens each on average. No two share their text."""
    draw = random.Random(seed)

    def text(length: int) -> str:
        return f"{draw.random()} {PROSE[(start := draw.randrange(len(PROSE) - length)) : start + length]}"

    messages = [{"role": "system", "content": text(500)}, {"role": "user", "content": text(500)}]
    while len(messages) < count:
        call = {"id": "a", "type": "function", "function": {"name": "search", "arguments": {"query": text(40)}}}
        messages.append({"role": "assistant", "content": "", "reasoning_content": text(400), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "a", "content": text(3800)})
    return messages


def milliseconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return 1e3 * (time.perf_counter() - start)


def compare(name: str, source: str | None) -> None:
    plain = AutoTokenizer.from_pretrained(MODEL, model_max_length=10**9)
    if source:
        plain.chat_template = source
        plain.add_special_tokens({"extra_special_tokens": sorted(set(CONTROL_TOKEN.findall(source)))})
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        template = akv.ChatTemplate(folder)

    def ours(body: dict) -> akv.History:
        return plan_chat(ChatRequest.read(body), template, None, 131_072).history

    for count in 200, 2000:
        rows = []
        for seed in range(count, count + ROUNDS):
            messages = conversation(count + 2, seed)
            first, second = (
                json.loads(json.dumps({"messages": part, "tools": TOOLS, "cache_policy": "rolling_drop:12"}))
                for part in (messages[:-2], messages)
            )
            theirs = milliseconds(plain.apply_chat_template, messages[:-2], TOOLS, add_generation_prompt=True)
            rows.append((theirs, milliseconds(ours, first), milliseconds(ours, second)))
        theirs, new, warm = map(median, zip(*rows, strict=True))
        cells = f"{theirs:,.0f}", f"{new:,.0f}", f"{new / theirs:.2f}", f"{warm:,.1f}", f"{warm / theirs:.3f}"
        print(f"| {name} | {count:,} | {len(ours(first)):,} | {' | '.join(cells)} |", flush=True)


def compare_whole_turn() -> None:
    """All that `Service.chat` does for one more turn, the steps of a narrow model included, against tokenising."""
    template, messages = akv.ChatTemplate(MODEL), conversation(210 + 2 * ROUNDS, seed=0)
    service, plain, rows = akv.Service(narrow_engine(), template), AutoTokenizer.from_pretrained(MODEL), []
    for count in range(210, len(messages) + 1, 2):
        body = json.loads(
            json.dumps({"messages": messages[:count], "max_tokens": 1, "cache_policy": "rolling_drop:12"})
        )
        text = "".join(message["content"] for message in messages[:count])
        rows.append((milliseconds(plain.backend_tokenizer.encode, text), milliseconds(service.chat, body)))
    theirs, ours = map(median, zip(*rows[1:], strict=True))
    tokens = service.plan(body)["prompt_tokens"]
    print(f"\nA whole turn on {tokens:,} tokens: {ours:.0f} ms, {ours / theirs:.2f} of tokenising's {theirs:.0f} ms")


if __name__ == "__main__":
    print("| template | messages | tokens | plain, ms | first turn, ms | ratio | next turn, ms | ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for path in map(Path, sys.argv[1:]):
        compare(path.stem, path.read_text())
    compare("SmolLM2", None)
    compare_whole_turn()
