"""`Trajectory`: one recorded run of an agent. And the files that hold them."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

from akvjax.agent.baselines import Trim
from akvjax.agent.conversation import Policy
from akvjax.agent.policy import CachePolicy
from akvjax.chat.messages import Json, Message, read_messages, read_tools
from akvjax.errors import InputError, require_number, require_type
from akvjax.study import formats
from akvjax.study.records import File, records

Item = TypeVar("Item")
Fitted = TypeVar("Fitted", bound=Policy)

_SUFFIXES = ".json", ".jsonl", ".ndjson", ".traj"


@dataclass(frozen=True, repr=False)
class Trajectory:
    """OpenAI's messages and tools. The agent made one request before each of its replies."""

    messages: list[Message]
    tools: Sequence[Json] = ()
    name: str = "trajectory"

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", read_messages(self.messages))
        object.__setattr__(self, "tools", read_tools(self.tools))
        if not self.replies:
            raise InputError("No assistant's message follows another's, so it has no request. Give a whole trajectory.")

    def __repr__(self) -> str:
        return f"<Trajectory {self.name!r} of {len(self.messages)} messages, {len(self.replies)} requests>"

    @classmethod
    def of(cls, value: Any) -> "Trajectory":
        """From itself, a list of messages, an agent's `Transcript`, or a saved record."""
        if isinstance(value, cls):
            return value
        return cls(*formats.conversation(getattr(value, "messages", value)))

    @property
    def replies(self) -> list[int]:
        """The messages that answer a request."""
        roles = pairwise(message["role"] for message in self.messages)
        return [index for index, (before, role) in enumerate(roles, 1) if role == "assistant" != before]

    @property
    def task(self) -> str:
        """The first prompt. Runs of one task are alike, so they belong on the same side of a split."""
        return repr([message["content"] for message in self.messages[: self.replies[0]]])

    @property
    def roles(self) -> tuple[str, ...]:
        """Of its results. An agent that makes no tool calls gets them as the user's messages."""
        uses_tools = any(message["role"] == "tool" or "tool_calls" in message for message in self.messages)
        return ("tool",) if uses_tools or self.tools else ("user",)

    def end_of(self, reply: int) -> int:
        """The message after a reply, which may have been recorded as several."""
        later = range(reply, len(self.messages))
        return next((index for index in later if self.messages[index]["role"] != "assistant"), later.stop)

    def until(self, stop: int) -> Self:
        """With only the messages before this one."""
        return replace(self, messages=self.messages[:stop])

    def fit(self, policy: Fitted) -> Fitted:
        """With the roles of these results in place of the default."""
        is_default = isinstance(policy, CachePolicy | Trim) and tuple(policy.roles) == ("tool",)
        return replace(policy, roles=self.roles) if is_default else policy  # type: ignore[arg-type]


def read_trajectories(*paths: File | Iterable[File]) -> list[Trajectory]:
    """Those in these files, and in the JSON, JSONL and .traj files under these folders."""
    trajectories = []
    for trajectory in each_trajectory(paths):
        if isinstance(trajectory, InputError):
            raise trajectory
        trajectories.append(trajectory)
    return trajectories


def each_trajectory(sources: Any) -> Iterator[Trajectory | InputError]:
    """From files, folders and trajectories, one or many. What cannot be read gives its error, and the rest go on."""
    if isinstance(sources, str | PathLike):
        path = Path(sources).expanduser()
        files = sorted(filter(_may_hold_trajectories, path.rglob("*"))) if path.is_dir() else [path]
        if not files:
            yield InputError(f"{path}: it has no {', '.join(_SUFFIXES)} file.")
        yield from chain.from_iterable(map(_in_file, files))
    elif isinstance(sources, dict) or not isinstance(sources, Iterable) or _is_conversation(sources):
        yield Trajectory.of(sources)
    else:
        yield from chain.from_iterable(map(each_trajectory, sources))


def split(items: Sequence[Item], train: int, seed: int = 0) -> tuple[list[Item], list[Item]]:
    """So many tasks, drawn at random, to train on, and the rest to hold out. Trajectories go with their task."""
    require_type(items, list | tuple, "Give a list of trajectories or of tasks, such as read_trajectories(path)")
    groups = defaultdict[object, list[Item]](list)
    for number, item in enumerate(items):
        groups[Trajectory.of(item).task if hasattr(item, "messages") or _is_conversation(item) else number].append(item)
    if len(groups) < 2:
        raise InputError(f"There are {len(groups)} tasks, by their first prompts. Give at least two to split.")
    require_number("train", train, 1, len(groups) - 1)
    shuffled = random.Random(seed).sample(list(groups.values()), len(groups))
    return list(chain(*shuffled[:train])), list(chain(*shuffled[train:]))


def _may_hold_trajectories(path: Path) -> bool:
    """preds.json has the patches of a SWE-bench run."""
    is_data = path.name.removesuffix(".gz").endswith(_SUFFIXES) and path.name != "preds.json"
    return is_data and path.is_file() and not written_by(path)


def written_by(path: Path) -> str | None:
    """The command whose `--json` wrote this file, if one did."""
    with suppress(OSError), path.open("rb") as file:
        return {b'{"prices":': "analyze", b'{"bench":"': "bench"}.get(file.read(10))
    return None


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and formats.is_message(value[0])


def _in_file(path: Path) -> Iterator[Trajectory | InputError]:
    found = records(path)
    if not (head := list(islice(found, 2))):
        yield InputError(f"{path}: it is empty.")
    elif any(formats.is_message(value) for _, value in head):  # a line for each message, of which none can be spared
        lines = [value for _, value in chain(head, found)]
        yield next((line for line in lines if isinstance(line, InputError)), None) or _read(head[0][0], lines)
    else:
        for where, value in chain(head, found):
            if isinstance(value, list) and value and not _is_conversation(value):
                yield from (_read(f"{where}, item {number}", item) for number, item in enumerate(value, 1))
            else:
                yield value if isinstance(value, InputError) else _read(where, value)


def _read(where: str, record: Any) -> Trajectory | InputError:
    try:
        return Trajectory(*formats.conversation(record), name=where)
    except InputError as error:
        return InputError(f"{where}: {error}")
