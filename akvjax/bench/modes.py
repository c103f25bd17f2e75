"""The requests that each way of managing context makes of a conversation.

What the model writes is timed and then discarded, summaries too, so that every server gets the same requests.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from akvjax.agent.baselines import Summarise, Trim
from akvjax.agent.parts import EachResult, KeepResults
from akvjax.agent.policy import CachePolicy
from akvjax.agent.steps import Steps, run
from akvjax.agent.transcript import Transcript
from akvjax.bench.workload import Workload, words
from akvjax.chat.messages import Json, Message
from akvjax.chat.operations import MessageOperation
from akvjax.study.trajectories import Trajectory


class Call(NamedTuple):
    """One request. It is greedy, and asks for exactly `max_tokens`."""

    messages: list[Message]
    cache: Sequence[MessageOperation] = ()
    tools: Sequence[Json] = ()
    max_tokens: int = 0


Turn = list[Call]
"""The request for a reply, after any for a summary."""
Mode = Callable[[list[Message]], Turn]
"""Takes the messages so far, for each turn in order."""


def _full(workload: Workload, trajectory: Trajectory) -> Mode:
    return lambda messages: [Call(messages)]


def _trim(workload: Workload, trajectory: Trajectory) -> Mode:
    trim = trajectory.fit(Trim(workload.keep, placeholder=""))
    return lambda messages: [Call(trim.apply(messages))]


def _summary(workload: Workload, trajectory: Trajectory) -> Mode:
    baseline, transcript, random = Summarise(workload.summary_at), Transcript(), np.random.default_rng(workload.seed)

    def turn(messages: list[Message]) -> Turn:
        calls: Turn = []

        def write(prompt: list[Message]) -> Steps[str]:
            yield from ()
            calls.append(Call(prompt, max_tokens=workload.summary))
            return words(workload.summary, random)

        transcript.messages = messages
        edited = run(baseline.edit(transcript, write))
        return [*calls, Call(edited)]

    return turn


def _drop(workload: Workload, trajectory: Trajectory) -> Mode:
    policy = trajectory.fit(CachePolicy(EachResult(), KeepResults(workload.keep), reposition=EachResult()))
    operations = policy.operations(trajectory.messages)
    return lambda messages: [Call(messages, [one for one in operations if one["after"] < len(messages)])]


MODES: dict[str, Callable[[Workload, Trajectory], Mode]] = {
    "full": _full,
    "trim": _trim,
    "summary": _summary,
    "drop": _drop,
}


def turns(workload: Workload, trajectory: Trajectory, mode: str, salt: str) -> Iterator[Turn]:
    """`salt` begins the task, so that a cache has nothing of this conversation but its system prompt."""
    messages, turn = list(map(_as_sent, trajectory.messages)), MODES[mode](workload, trajectory)
    task = next(at for at, message in enumerate(messages) if message["role"] != "system")
    messages[task] |= {"content": f"{salt} {messages[task]['content']}"}
    for reply in trajectory.replies:
        tokens = workload.reply_tokens(trajectory.messages[reply : trajectory.end_of(reply)])
        calls = turn(messages[:reply])
        yield [call._replace(tools=trajectory.tools, max_tokens=call.max_tokens or tokens) for call in calls]


def openings(trajectories: list[Trajectory], salt: str) -> list[Call]:
    """A request for each system prompt and its tools, with `salt` for a task."""
    heads = (([*takewhile(lambda m: m["role"] == "system", one.messages)], one.tools) for one in trajectories)
    distinct = {repr(head): head for head in heads}.values()
    return [Call([*system, {"role": "user", "content": salt}], tools=tools) for system, tools in distinct]


def _as_sent(message: Message) -> Message:
    """OpenAI's API has a call's arguments as a string."""
    calls = [
        {
            "type": "function",
            **call,
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
        }
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls} if calls else {})
