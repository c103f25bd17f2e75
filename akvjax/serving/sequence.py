"""A running request's place in the cache."""

import numpy as np

from akvjax.attention.plan import PAGE, PlanBuilder, extended, slices_seen_by
from akvjax.serving import trie
from akvjax.serving.pages import Tickets, pages_of, slots_of
from akvjax.serving.prefixes import PrefixCache, Tip
from akvjax.serving.request import Request
from akvjax.serving.restore import Restore


class Sequence:
    """A running request. It pins the pages that it will read, and is the one writer of those that it takes."""

    def __init__(
        self, request: Request, cache: PrefixCache, end: trie.Node, tickets: Tickets, restore: Restore
    ) -> None:
        self.request, self._cache, self.end = request, cache, end
        room = request.max_tokens - len(request.tokens)
        self._tokens = request.history().tokens
        self._tickets = np.append(tickets, np.zeros(room, np.int64))
        self._slots = slots_of(self._tickets)
        self._dropped_at = request.timeline.dropped_at(len(self._tickets))
        self._queries = restore.queries
        self._decoding = len(tickets)  # the index to compute once `_queries` is used up
        self._slices = np.zeros((0, 4), np.int32)  # what the last token placed reads
        self._page, self._ticket = 0, 0  # the page being written, and its next slot's ticket
        self.row = 0
        """Its place among the sampled sequences of the last step that sampled it."""
        self.pages = restore.pages
        """Each pinned page, with the index of the first token that does not read it."""
        cache.pages.pin(self.pages)
        cache.go_through(end)

    @property
    def prefilling(self) -> bool:
        return self.prefill_left > 0

    @property
    def prefill_left(self) -> int:
        return len(self._queries)

    @property
    def tokens_placed(self) -> int:
        """How many generated tokens have slots, once the prompt has."""
        return self._decoding - len(self.request.prompt)

    @property
    def ending(self) -> bool:
        """Whether a step under way is choosing its last token."""
        return not self.prefilling and self.tokens_placed + 1 == self.request.max_tokens

    @property
    def room(self) -> int:
        """How many more entries there are slots for."""
        return -self._ticket % PAGE + self._cache.pages.unpinned * PAGE

    @property
    def writing(self) -> int:
        """The page that it has begun and not filled, or 0."""
        return self._page if self._ticket % PAGE else 0

    def yet_to_read(self) -> Tickets:
        """The entries that its next token attends to."""
        return self._tickets[self.request.timeline.seen_by(self.next_index)[0][:-1]]

    def place(self, most: int, plan: PlanBuilder) -> list[int]:
        """Add the next segment, of `most` tokens at most, to the plan. Gives its token ids."""
        timeline, start = self.request.timeline, self.next_index
        if self.prefilling:
            ahead = self._queries[: min(most, timeline.segment_stop(start) - start)]
            stop = start + int(np.count_nonzero(ahead - start == np.arange(len(ahead))))
            self._queries, ids = self._queries[stop - start :], self._tokens[start:stop].tolist()
            slots = self._take_slots(start, stop)
            # Published before it is computed: a step writes before it reads, so others in this step can share it.
            self._publish(self.end, start, stop)
        else:
            known = self.tokens_placed < len(self.request.tokens)  # or else a step under way is choosing it
            self._decoding = stop = start + 1
            ids, slots = [self.request.tokens[-1].id if known else ~self.row], self._take_slots(start, stop)
        if start >= len(self._tokens) and timeline.segment_stop(start - 1) > start:
            self._slices = extended(self._slices, slots[0])
        else:
            self._slices = slices_seen_by(timeline, stop - 1, self._slots)
        plan.add(slots, self._slices)
        return ids

    def release_dropped(self) -> None:
        """After a step, let go of the pages that no later token reads."""
        if (index := self.next_index) <= len(self._tokens):
            done = [page for page, until in self.pages.items() if until <= index and page != self.writing]
            self._cache.pages.unpin(done)
            for page in done:
                del self.pages[page]

    def release(self) -> None:
        """Stop running, and leave a tip that holds what is active."""
        cache, prompt, salt = self._cache, self.request.prompt, self.request.salt
        prompt_end = trie.enter(cache.root, prompt, salt)
        computed = self.request.tokens[: self.tokens_placed]  # a stop token may have been placed, but is not kept
        end = trie.enter(cache.root, prompt.append([token.id for token in computed]), salt)
        self._publish(end, len(self._tokens), len(prompt) + len(computed))
        tickets = trie.read(end)
        active = cache.pages.valid(tickets) & (self._dropped_at[: len(tickets)] > self.next_index)
        trie.leave(prompt_end)
        trie.leave(self.end)
        cache.keep(prompt_end, Tip(end, np.unique(pages_of(tickets[active])).tolist()))
        cache.pages.unpin(self.pages)

    @property
    def next_index(self) -> int:
        return int(self._queries[0]) if self.prefilling else self._decoding

    def _take_slots(self, start: int, stop: int) -> list[int]:
        index = start
        while index < stop:
            if not self._ticket % PAGE:
                self._page, self._ticket = self._cache.take_page()
            end = min(stop, index + PAGE - self._ticket % PAGE)
            self._tickets[index:end] = range(self._ticket, self._ticket + end - index)
            self.pages[self._page] = max(self.pages.get(self._page, 0), *self._dropped_at[index:end].tolist())
            self._ticket, index = self._ticket + end - index, end
        self._slots[start:stop] = slots_of(self._tickets[start:stop])
        return self._slots[start:stop].tolist()

    def _publish(self, end: trie.Node, start: int, stop: int) -> None:
        """Fill the trie's holes. A cold start replaces the rest too, since its entries take fewer pages."""
        trie.write(end, start, self._tickets[start:stop], None if self.request.cold else self._cache.pages.valid)
