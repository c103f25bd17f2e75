"""`akvjax demo`: one tool-using conversation, played with full context, with trimmed text and with rolling drop.

The tool calls are scripted, so that all three ways see the same conversation. The model still answers every turn.
"""

import json
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from akvjax.agent.baselines import Trim
from akvjax.agent.parts import EachResult, KeepResults
from akvjax.agent.policy import CachePolicy
from akvjax.cache.history import History
from akvjax.chat.messages import Message
from akvjax.chat.template import ChatTemplate
from akvjax.serving.engine import Engine
from akvjax.serving.generation import Sampling

KEEP = 5
"""How many of the latest tool results the trimmed text and the rolling drop keep."""

_PORTS = "Bergen Cadiz Dakar Genoa Hobart Izmir Kobe Lagos Malmo Naples Odesa Porto Riga Split Tallinn Valencia".split()
_CARGOES = "timber grain copper coffee cotton salt rice marble wool sugar paper olives cement glass tea rubber".split()
_FOUND_AT = _PORTS[-1]


class Outcome(NamedTuple):
    computed_tokens: int
    active_tokens: int
    seconds: float
    answer: str


def conversation() -> Iterator[list[Message]]:
    """The messages so far, each time the agent is to speak."""
    task = "Find the missing ship Aurora. Read each port's log with the read_log tool."
    messages: list[Message] = [
        {"role": "system", "content": "You are a shipping agent."},
        {"role": "user", "content": task},
    ]
    for port in _PORTS:
        call = {
            "id": port,
            "type": "function",
            "function": {"name": "read_log", "arguments": json.dumps({"port": port})},
        }
        result = {"role": "tool", "tool_call_id": port, "content": _read_log(port)}
        messages = [*messages, {"role": "assistant", "content": None, "tool_calls": [call]}, result]
        yield messages
    yield [*messages, {"role": "user", "content": "In which port is the missing ship Aurora? Answer in one sentence."}]


def _read_log(port: str) -> str:
    draw = random.Random(port)
    lines = [
        f"Berth {berth} unloaded {draw.randint(20, 900)} tonnes of {draw.choice(_CARGOES)} in {berth + 2} hours."
        for berth in range(1, 7)
    ]
    news = f"The missing ship Aurora is in the port of {port}." if port == _FOUND_AT else "Nothing else to report."
    return " ".join([f"Log of {port}.", *lines, news])


def full_context(template: ChatTemplate, messages: list[Message]) -> History:
    return template.history(messages)


def trimmed_text(template: ChatTemplate, messages: list[Message]) -> History:
    return template.history(Trim(KEEP, placeholder="").apply(messages))


def rolling_drop(template: ChatTemplate, messages: list[Message]) -> History:
    policy = CachePolicy(selector=KeepResults(KEEP), reposition=EachResult())
    return template.history(messages, policy.operations(messages))


Way = Callable[[ChatTemplate, list[Message]], History]
WAYS: dict[str, Way] = {"full context": full_context, "trimmed text": trimmed_text, "rolling drop": rolling_drop}


def play(engine: Engine, template: ChatTemplate, name: str, console: Console) -> Outcome:
    """Play every turn one way, from an empty cache."""
    engine.flush()
    turns, computed, start = list(conversation()), 0, time.perf_counter()
    for messages in track(turns, name, console=console, auto_refresh=False):
        history = WAYS[name](template, messages)
        completion = engine.generate(history, Sampling(max_tokens=24 if messages is turns[-1] else 8, temperature=0))
        computed += completion.usage.computed_tokens
    return Outcome(computed, history.active_tokens, time.perf_counter() - start, template.decode(completion.token_ids))


def run_demo(model: str) -> None:
    console = Console(markup=False, highlight=False)
    console.print(f"Loading {model} and compiling. The first run takes up to a minute.")
    template, engine = ChatTemplate(model), Engine(model, max_total_tokens=8192, max_running_requests=1)
    console.print(
        f"\nAn agent reads {len(_PORTS)} port logs to find the ship Aurora, which is in {_FOUND_AT}. Trimming empties "
        f"all but the last {KEEP} logs in the text. Rolling drop keeps the text and drops their KV entries.\n"
    )
    table = Table()
    for heading in ("", "prompt tokens\ncomputed", "active cache\nat the end", "seconds"):
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    table.add_column("final answer")
    for name in WAYS:
        computed, active, seconds, answer = play(engine, template, name, console)
        table.add_row(name, f"{computed:,}", f"{active:,}", f"{seconds:.1f}", Text(answer.strip()))
    console.print(table)
