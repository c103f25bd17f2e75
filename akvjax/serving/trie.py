"""The op-keyed trie: for every history seen lately, the ticket of each token's cache entry.

An operation is part of the key of the tokens after it, not of those before. So append-then-drop and drop-then-append
part ways at the first token whose KV differs, and no earlier. An evicted entry stays as a stale ticket, a *hole*, and
what follows it still matches.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from akvjax.cache.history import History, Operation, marks_of
from akvjax.drawing.svg import counted
from akvjax.drawing.tree import Stretch, draw_tree
from akvjax.serving.pages import UNWRITTEN, Tickets

Key = tuple[tuple[Operation, ...], int, str]
"""The operations that fire just before a node's first token, that token, and the salt of whoever may share it."""


@dataclass(eq=False, slots=True)
class Node:
    """A stretch of tokens, from index `start`, with no operation inside it."""

    parent: "Node | None" = field(repr=False)
    key: Key
    start: int
    tokens: Int[np.ndarray, "token"]
    tickets: Tickets
    children: "dict[Key, Node]" = field(default_factory=dict, repr=False)
    users: int = 0
    """Requests and idle conversations whose path ends here. A node with no user below it is pruned."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def salt(self) -> str:
        return self.key[2]


class NodeCopy(NamedTuple):
    """A node as it was. Its `operations` fire just before its first token, which has index `start`."""

    parent: int | None
    """Its parent's place in `Snapshot.nodes`, or None if it begins a history."""
    start: int
    operations: tuple[Operation, ...]
    tokens: Int[np.ndarray, "token"]
    cached: Bool[np.ndarray, "token"]
    evicted: Bool[np.ndarray, "token"]
    """The holes. A token that is neither cached nor evicted has not been computed."""


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """The trie at one moment. Parents come before their children."""

    nodes: tuple[NodeCopy, ...]

    def __repr__(self) -> str:
        branches = counted(len(self.nodes) - len({node.parent for node in self.nodes} - {None}), "branch", "es")
        cached = sum(np.count_nonzero(node.cached) for node in self.nodes)
        evicted = sum(np.count_nonzero(node.evicted) for node in self.nodes)
        return f"<Trie of {counted(len(self.nodes), 'node')} in {branches}, {cached:,} cached, {evicted:,} evicted>"

    def _repr_html_(self) -> str:
        nodes = [
            Stretch(node.parent, node.start, np.where(node.cached, 0, 2 - node.evicted), marks_of(node.operations))
            for node in self.nodes
        ]
        return draw_tree(repr(self)[1:-1], nodes)


def empty_trie() -> Node:
    return Node(None, ((), 0, ""), 0, np.zeros(0, np.int32), np.zeros(0, np.int64))


def enter(root: Node, history: History, salt: str = "") -> Node:
    """The node at which `history` ends, made if need be. It keeps its path alive until `leave`."""
    tokens, node = history.tokens, root
    firing = operations_by_index(history)
    for stop in (*firing, len(tokens)):
        while (start := node.stop) < stop:
            key = firing.get(start, ()), int(tokens[start]), salt
            child = node.children.get(key)
            if child is None:
                child = Node(node, key, start, tokens[start:stop].copy(), np.full(stop - start, UNWRITTEN, np.int64))
                node.children[key] = child
            wanted = tokens[start : min(stop, child.stop)]
            if wanted.tobytes() != child.tokens.tobytes():
                differs = np.append(wanted != child.tokens[: len(wanted)], True)
                child = _split(node, child, int(differs.argmax()))
            node = child
    node.users += 1
    return node


def operations_by_index(history: History) -> dict[int, tuple[Operation, ...]]:
    return {at: tuple(operations) for at, operations in groupby(history.operations, lambda operation: operation.at)}


def leave(node: Node) -> None:
    node.users -= 1
    while node.parent is not None and not node.users and not node.children:
        del node.parent.children[node.key]
        node = node.parent


def lineage(node: Node | None) -> Iterator[Node]:
    """The node, then its ancestors."""
    while node is not None:
        yield node
        node = node.parent


def read(end: Node) -> Tickets:
    """The tickets of the whole path to `end`."""
    return np.concatenate([node.tickets for node in lineage(end)][::-1])


def write(end: Node, start: int, tickets: Tickets, keep: Callable[[Tickets], np.ndarray] | None) -> None:
    """Replace tickets on the path to `end`, from index `start` on, but not those for which `keep` is true."""
    stop = start + len(tickets)
    for node in lineage(end):
        if node.start < stop:
            first, last = max(start, node.start), min(stop, node.stop)
            old = node.tickets[first - node.start : last - node.start]
            np.copyto(old, tickets[first - start : last - start], where=True if keep is None else ~keep(old))
        if node.start <= start:
            return


def snapshot(root: Node, valid: Callable[[Tickets], np.ndarray]) -> Snapshot:
    nodes: list[NodeCopy] = []
    pending: list[tuple[int | None, Node]] = [(None, child) for child in reversed(root.children.values())]
    while pending:  # a long conversation is deeper than Python's stack
        parent, node = pending.pop()
        pending += [(len(nodes), child) for child in reversed(node.children.values())]
        cached = valid(node.tickets)
        evicted = ~cached & (node.tickets != UNWRITTEN)
        nodes.append(NodeCopy(parent, node.start, node.key[0], node.tokens.copy(), cached, evicted))
    return Snapshot(tuple(nodes))


def _split(parent: Node, node: Node, length: int) -> Node:
    """Put the node's first tokens in a new node above it. Whoever ended at `node` still does."""
    upper = Node(parent, node.key, node.start, node.tokens[:length].copy(), node.tickets[:length].copy())
    node.parent, node.key, node.start = upper, ((), int(node.tokens[length]), node.salt), upper.stop
    node.tokens, node.tickets = node.tokens[length:], node.tickets[length:]
    parent.children[upper.key], upper.children[node.key] = upper, node
    return upper
