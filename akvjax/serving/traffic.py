"""The requests that a server has taken on: a bounded number, which it can wait for or end."""

import asyncio
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException

from akvjax.serving.exchange import Exchange
from akvjax.serving.service import Service
from akvjax.serving.settings import Settings

_BODIES = 64  # the requests under way may have sent as much as this many of the largest
_RETRY = {"Retry-After": "1"}


@dataclass(eq=False)
class Visit:
    """One HTTP request, as far as it has come."""

    task: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)
    began: float = field(default_factory=time.monotonic)
    tenant: int = 0
    status: int | None = None
    """Of the response, or of whatever cut it short."""
    exchange: Exchange | None = None
    places: int = 0
    body_bytes: int = 0


class Traffic:
    """It refuses everything until it is opened, and again once it is closed. Threads may share one."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.service: Service | None = None
        self._refusal: str | None = "The model is still loading. Wait until /health answers 200."
        self._ended = False
        self._visits: set[Visit] = set()
        self._places = self._body_bytes = 0
        self._changed = threading.Condition()

    def open(self, service: Service) -> None:
        self.service, self._refusal = service, None

    def close(self, reason: str, patience: float) -> None:
        """Refuse new requests, wait this many seconds at most for the rest, and then fail them."""
        try:
            with self._changed:
                self._refusal = self._refusal if self._ended else reason
                self._changed.wait_for(lambda: not self._visits, patience)
        finally:
            with self._changed:
                for visit in self._visits:
                    if visit.exchange:
                        visit.exchange.cancel(self.unavailable())
                    elif visit.task and not self._ended:
                        visit.task.get_loop().call_soon_threadsafe(visit.task.cancel)
                self._ended = True

    def require_open(self) -> Service:
        if self._refusal or not self.service:
            raise self.unavailable()
        return self.service

    def admit(self, visit: Visit) -> Service:
        with self._changed:
            service = self.require_open()
            self._visits.add(visit)
            self.take(visit, places=1)
        return service

    def take(self, visit: Visit, places: int = 0, body_bytes: int = 0) -> None:
        """Give an admitted request more room, or raise 429. Each choice needs a place, in a step or in the queue."""
        with self._changed:
            if self._ended or not self.service:
                raise self.unavailable()
            most = self.service.engine.max_running_requests + self.settings.max_queued_requests
            crowded = places and self._places + places > most and self._places > visit.places
            if crowded or self._body_bytes + body_bytes > _BODIES * self.settings.max_body_bytes:
                raise HTTPException(429, "The server's queue is full. Try again soon.", _RETRY)
            visit.places, self._places = visit.places + places, self._places + places
            visit.body_bytes, self._body_bytes = visit.body_bytes + body_bytes, self._body_bytes + body_bytes

    def attach(self, visit: Visit, exchange: Exchange) -> None:
        """From here on, the request can be ended."""
        with self._changed:
            visit.exchange = exchange
            if self._ended:
                exchange.cancel(self.unavailable())

    def leave(self, visit: Visit) -> None:
        """However a request ends, this gives back its room here and its pages in the engine."""
        if visit.exchange:
            visit.exchange.cancel()
        with self._changed:
            self._visits.discard(visit)
            self._places, self._body_bytes = self._places - visit.places, self._body_bytes - visit.body_bytes
            self._changed.notify_all()

    def unavailable(self) -> HTTPException:
        return HTTPException(503, self._refusal, _RETRY)
