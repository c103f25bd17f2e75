"""What an engine counts, and how it stands."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Eviction = Literal["dropped", "earlier_turn", "idle"]
"""Why a page could be taken, in the order in which they are. See `PrefixCache`."""

TOKEN_KINDS = "drop_skipped", "cached", "repos", "computed", "generated"
"""The first four are in the order of `Usage`."""


@dataclass
class Totals:
    """Since the engine was made."""

    tokens: Counter[str] = field(default_factory=Counter)
    """By kind. A prompt counts for each of its choices, and again after a preemption."""
    evicted_pages: Counter[Eviction] = field(default_factory=Counter)
    restores: int = 0
    """Prefills that had to compute an evicted entry, or one that is dropped by the end of the prompt."""
    preemptions: int = 0
    failed_steps: int = 0


class Stats(NamedTuple):
    running: int
    waiting: int
    pinned_tokens: int
    """Slots in pages that running requests need."""
    idle_tokens: int
    """Slots in pages that are kept for a conversation's next turn."""
    free_tokens: int
    stepping_for: float
    """The seconds that the step under way has taken so far, or 0."""
    totals: Totals
