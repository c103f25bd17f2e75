"""`Settings`: where a server listens, whom it serves, and how long it waits."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from akvjax.errors import InputError, require_number, require_type
from akvjax.serving.limits import BODY_BYTES


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 30000
    """0 takes any free port."""
    api_key: str | Sequence[str] | None = field(
        default_factory=lambda: os.environ.get("AKVJAX_API_KEY", "").split(), repr=False
    )
    """Each key has a cache of its own."""
    allow_unauthenticated: bool = False
    """Lets a server with no key listen beyond loopback, and answer to any host name."""
    max_queued_requests: int = 1024
    max_body_bytes: int = BODY_BYTES
    drain_timeout: float = 60
    """The seconds that requests under way have to end, once the server is told to stop."""
    watchdog_timeout: float = 300
    """The engine is given up for dead if one step takes this many seconds."""

    def __post_init__(self) -> None:
        require_type(self.api_key, str | list | tuple | None, "Give api_key as a string, or a list of them")
        if not all(isinstance(key, str) and key and all("!" <= letter <= "~" for letter in key) for key in self.keys):
            raise InputError("An API key is empty, or has spaces or characters beyond ASCII. Choose another.")
        require_type(self.allow_unauthenticated, bool, "Give allow_unauthenticated as True or False")
        require_number("port", self.port, 0, 2**16 - 1)
        require_number("max_queued_requests", self.max_queued_requests, 0, math.inf)
        require_number("max_body_bytes", self.max_body_bytes, 1, math.inf)
        require_number("drain_timeout", self.drain_timeout, 0.0, 10**6)
        require_number("watchdog_timeout", self.watchdog_timeout, 0.001, math.inf)

    @property
    def keys(self) -> Sequence[str]:
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []
