"""`Transcript`: all that a conversation needs to go on, as JSON."""

import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from akvjax.chat.messages import Json, Message, plain
from akvjax.chat.operations import MessageOperation, read_operations
from akvjax.errors import InputError

FORMAT_VERSION = 1


@dataclass
class Transcript:
    """It only grows. The policy and the tools are code, and are not part of it."""

    messages: list[Message] = field(default_factory=list)
    """In OpenAI's form, whole, whatever has been dropped, trimmed or summarised."""
    operations: list[MessageOperation] = field(default_factory=list)
    usage: list[Json] = field(default_factory=list)
    """That of each response, summaries and calls to cache tools included."""
    settled: int = 0
    """How many messages the policy has seen."""
    digest: str = ""
    """Of those messages, by which an edit to them is noticed."""
    own: list[int] = field(default_factory=list)
    """The messages that are calls to a cache tool and their results, which a wrapped loop never sees."""
    withheld: list[Json] = field(default_factory=list)
    """All calls of the last reply, if a wrapped loop got only some of them."""
    tokens: int = 0
    """The length of the last prompt and its reply, or 0 if that is not known."""
    summary: str = ""
    summarised: int = 0
    """The summary stands for the messages from the first assistant's up to this one."""

    def __post_init__(self) -> None:
        self.messages = list(map(plain, self.messages))

    def digest_of(self, count: int) -> str:
        return hashlib.sha256(json.dumps(self.messages[:count], sort_keys=True).encode()).hexdigest()

    def to_json(self) -> Json:
        return {"version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, value: Any) -> Self:
        if (version := value.get("version") if isinstance(value, dict) else None) != FORMAT_VERSION:
            raise InputError(
                f"This has the version {version!r:.20}, not {FORMAT_VERSION}. Give what Transcript.save wrote, or "
                "upgrade akvjax if a later release wrote it."
            )
        kinds = {name: type(default) for name, default in vars(cls()).items()}
        if wrong := [name for name, kind in kinds.items() if not isinstance(value.get(name), kind)]:
            raise InputError(f"This transcript is damaged: its {wrong[0]} is missing or of the wrong type.")
        read_operations({"cache": value["operations"]}, len(value["messages"]))
        return cls(**{name: value[name] for name in kinds})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it whole or not at all, so that an interrupted save keeps the earlier file."""
        path, text = Path(path).expanduser().resolve(), json.dumps(self.to_json(), indent=1)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_text(text)
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls.from_json(json.loads(Path(path).expanduser().read_bytes()))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path} as a transcript. {error}") from error
