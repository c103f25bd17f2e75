"""Makes a real engine say what a test wants, so that everything around the model runs as it would."""

import json
from collections import deque
from contextlib import contextmanager
from unittest import mock

import numpy as np


def call(name, **arguments):
    """A call in the form of Qwen and of the plain convention."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class _Forced:
    def __init__(self, ids, vocab_size):
        self._ids, self._vocab = deque(ids), np.arange(vocab_size)

    @property
    def allowed(self):
        return self._vocab == self._ids[0]

    def accept(self, token_id):
        self._ids.popleft()
        return not self._ids


@contextmanager
def saying(engine, template, replies):
    """Each request gets the next of `replies`, then an end token. Gives a list of the histories submitted.

    No token crosses a NUL in a reply.
    """
    replies, histories, submit = iter(replies), [], engine.submit

    def forced(history, sampling, on_token=None, constraint=None, **options):
        pieces = template.tokenizer.encode_batch(next(replies).split("\0"), add_special_tokens=False)
        ids = [*(id for piece in pieces for id in piece.ids), template.end_ids[0]]
        histories.append(history)
        return submit(history, sampling, on_token, _Forced(ids, engine.config.vocab_size), **options)

    with mock.patch.object(engine, "submit", forced):
        yield histories
