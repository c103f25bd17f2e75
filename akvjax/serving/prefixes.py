"""What stays cached between requests, and what is evicted first."""

from collections import Counter
from dataclasses import dataclass

from akvjax.cache.history import History
from akvjax.serving import trie
from akvjax.serving.pages import Pages
from akvjax.serving.stats import Eviction
from akvjax.serving.trie import Node


@dataclass(frozen=True, eq=False)
class Tip:
    """Where a conversation stopped, with the pages of the entries that were active then."""

    end: Node
    pages: list[int]


class PrefixCache:
    """The trie, the pages, and the tips that hold them. Pages for writing come, in this order, from:

    1. loose pages, whose entries no request reads and every tip below them has dropped;
    2. *passed* tips: earlier turns of conversations that have since gone on;
    3. idle conversations, the least recently used one whole. Taking a little of each would be worse, since a lost
       entry can be computed again only from what it saw, and that may be gone too.
    """

    def __init__(self, page_count: int, evicted: Counter[Eviction]) -> None:
        self.pages = Pages(page_count, evicted)
        self.root = trie.empty_trie()
        self.idle: dict[Node, Tip] = {}  # by the end of the prompt, which the next turn will go through
        self.passed: dict[Tip, None] = {}

    @property
    def tips(self) -> list[Tip]:
        return [*self.passed, *self.idle.values()]

    def take_page(self) -> tuple[int, int]:
        """See `Pages.take`. There must be an unpinned page."""
        while not self.pages.loose:
            self._forget_one()
        return self.pages.take()

    def touch(self, history: History, salt: str) -> list[Node]:
        """The keys in `idle` of the conversations that `history` continues. They become the most recently used."""
        end = trie.enter(self.root, history, salt)
        nodes = [node for node in trie.lineage(end) if node in self.idle]
        trie.leave(end)
        for node in nodes:
            self.idle[node] = self.idle.pop(node)
        return nodes

    def go_through(self, end: Node) -> None:
        """Note that a request has gone on from every tip whose prompt lies on the path to `end`."""
        for node in trie.lineage(end):
            if node in self.idle:
                self.passed[self.idle.pop(node)] = None

    def keep(self, prompt_end: Node, tip: Tip) -> None:
        """Take over a request's place in the trie, and hold its pages."""
        self.pages.hold(tip.pages)
        if prompt_end in self.idle:
            self.passed[self.idle.pop(prompt_end)] = None
        self.idle[prompt_end] = tip
        if len(self.idle) + len(self.passed) > self.pages.count:  # tips that share their pages must not pile up
            self._forget_one()

    def forget_all(self, salt_prefix: str) -> None:
        for tip in [tip for tip in self.passed if tip.end.salt.startswith(salt_prefix)]:
            del self.passed[tip]
            self._forget(tip, None)
        for node in [node for node in self.idle if node.salt.startswith(salt_prefix)]:
            self._forget(self.idle.pop(node), None)

    def _forget_one(self) -> None:
        if self.passed:
            del self.passed[tip := next(iter(self.passed))]
            self._forget(tip, "earlier_turn")
        else:
            self._forget(self.idle.pop(next(iter(self.idle))), "idle")

    def _forget(self, tip: Tip, reason: Eviction | None) -> None:
        self.pages.unhold(tip.pages, reason)
        trie.leave(tip.end)
