"""The results file: a line for each finished run, under a key that stands for all that decided it."""

import hashlib
import json
import mmap
import secrets
import threading
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from akvjax.agent.baselines import FullContext, Summarise, Trim
from akvjax.agent.conversation import Policy
from akvjax.agent.functions import Function
from akvjax.agent.policy import CachePolicy
from akvjax.chat.messages import Json
from akvjax.errors import InputError
from akvjax.study.evaluation.tasks import Task
from akvjax.study.records import File, records

_FIELDS = "key", "task", "policy", "reply", "limit", "messages", "tools", "usage", "operations"
_START = b'{"key": "'


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def task_digest(task: Task) -> str:
    """Of all but the answer, since a recorded reply is graded afresh."""
    schemas = [Function(tool).schema for tool in task.tools]
    return digest(vars(replace(task, answer="", choices=(), tools=(), tool_choice=None)), schemas)


def policy_digest(policy: Policy) -> str:
    """Nothing can tell that a policy written as code is unchanged, so its digest is new each time."""
    if type(policy) in (FullContext, Trim, Summarise):
        return digest(repr(policy))
    try:
        return digest(policy.to_json()) if type(policy) is CachePolicy else secrets.token_hex()
    except InputError:
        return secrets.token_hex()


class ResultsFile:
    """Threads may share one."""

    def __init__(self, path: File) -> None:
        self._path, self._lock = Path(path).expanduser(), threading.Lock()
        if self._path.suffix != ".jsonl":
            raise InputError(f"results is {str(path)!r}. Give a file whose name ends in .jsonl.", param="results")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._remove_half_line()
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another results file.") from error

    def read(self, keys: Container[str]) -> dict[str, Json]:
        """The runs that have these keys."""
        found = {}
        for where, line in records(self._path):
            if isinstance(line, InputError):
                raise InputError(f"{line} Delete that line, and its run will be done again.")
            if not isinstance(line, dict) or not line.keys() >= {*_FIELDS}:
                raise InputError(f"{where}: this is not a run of an evaluation. Choose another results file.")
            if line["key"] in keys:
                found[line["key"]] = {name: line[name] for name in _FIELDS}
        return found

    def append(self, key: str, run: Json) -> None:
        line = json.dumps({"key": key} | run, ensure_ascii=False).encode(errors="backslashreplace")
        with self._lock, self._path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            file.write(b"\n" * (file.read(1) not in b"\n") + line + b"\n")

    def _remove_half_line(self) -> None:
        with self._path.open("a+b") as file:
            if not file.tell():
                return
            with mmap.mmap(file.fileno(), 0) as data:
                last = data[(start := data.rfind(b"\n") + 1) :]
            try:
                json.loads(last)
            except ValueError:
                if _START.startswith(last[: len(_START)]):  # or the file is someone else's
                    file.truncate(start)
