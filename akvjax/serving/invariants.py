"""What must hold of the scheduler, the trie and the pool between any two steps."""

from collections import Counter

import numpy as np

from akvjax.serving.pages import pages_of
from akvjax.serving.prefixes import PrefixCache
from akvjax.serving.scheduler import Scheduler
from akvjax.serving.sequence import Sequence
from akvjax.serving.trie import Node


def check(scheduler: Scheduler) -> None:
    """Raise `AssertionError`, saying which invariant is broken."""
    _check_counts(scheduler.cache, scheduler.running)
    _check_sequences(scheduler.cache, scheduler.running)
    _check_trie(scheduler.cache, scheduler.running)


def _check_counts(cache: PrefixCache, running: list[Sequence]) -> None:
    pages, everything = cache.pages, range(1, cache.pages.count + 1)
    pins = Counter(page for sequence in running for page in sequence.pages)
    holds = Counter(page for tip in cache.tips for page in tip.pages)
    assert pages.pins[1:] == [pins[page] for page in everything], "pins differ from the requests' own"
    assert pages.holds[1:] == [holds[page] for page in everything], "holds differ from the tips' own"
    assert pages.loose.keys() == set(everything) - {*pins, *holds}, "a page is lost, or loose while in use"
    assert pages.unpinned == pages.count - len(pins), "the count of unpinned pages is off"


def _check_sequences(cache: PrefixCache, running: list[Sequence]) -> None:
    writing = [sequence.writing for sequence in running if sequence.writing]
    assert len(writing) == len(set(writing)), "a page has two writers"
    for sequence in running:
        tickets = sequence.yet_to_read()
        assert cache.pages.valid(tickets).all(), "an entry was evicted while in use"
        in_use = {*pages_of(tickets).tolist(), sequence.writing} - {0}
        assert in_use <= sequence.pages.keys(), "a page in use is not pinned"


def _check_trie(cache: PrefixCache, running: list[Sequence]) -> None:
    users = Counter([*(sequence.end for sequence in running), *(tip.end for tip in cache.tips)])
    nodes: list[Node] = [cache.root]
    for node in nodes:
        nodes += node.children.values()
        assert node.users == users.pop(node, 0), "a node's users are miscounted"
        assert node.users or node.children or node is cache.root, "a node that nobody uses was left in the trie"
        for key, child in node.children.items():
            assert (child.parent, child.key, child.start) == (node, key, node.stop), "a node does not follow its parent"
    assert not users, "a node in use was taken out of the trie"
    tickets = np.concatenate([node.tickets for node in nodes])
    tickets = tickets[cache.pages.valid(tickets)]
    assert len(tickets) == len(np.unique(tickets)), "two tokens have the same slot"
