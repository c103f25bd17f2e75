"""Slow, plain models of the cache that share no code with the package."""

import numpy as np

from akvjax import History


def random_steps(random, length, vocab=97, longest=40):
    """Steps ("append", ids), ("drop", indices) and ("repos", None) that append `length` tokens in all."""
    steps, count = [], 0
    while count < length:
        size = min(int(random.integers(1, longest)), length - count)
        steps.append(("append", random.integers(0, vocab, size).tolist()))
        count += size
        for _ in range(random.integers(0, 4)):
            kind, start = random.random(), int(random.integers(0, count))
            if kind < 0.4:
                steps.append(("repos", None))
            elif kind < 0.85:
                steps.append(("drop", range(start, min(count, start + int(random.integers(1, longest))))))
            else:
                steps.append(("drop", random.integers(0, count, 4).tolist()))
    return steps


def history_of(steps):
    history = History()
    for name, argument in steps:
        history = history.repos() if name == "repos" else getattr(history, name)(argument)
    return history


class ListCache:
    """The paper's definition, on a dict from index to position. `views[i]` is what token i saw, from `first`."""

    def __init__(self, steps, first=0):
        self.active, self.next_position, self.views, self.tokens = {}, 0, [], []
        for name, argument in steps:
            if name == "append":
                for token in argument:
                    self.active[len(self.tokens)] = self.next_position
                    self.next_position += 1
                    self.tokens.append(token)
                    self.views.append(dict(self.active) if len(self.tokens) > first else None)
            elif name == "drop":
                self.active = {index: at for index, at in self.active.items() if index not in argument}
            else:
                self.active = {index: at for at, index in enumerate(self.active)}
                self.next_position = len(self.active)


def rotated(x, positions, frequencies):
    """RoPE on [token, head, dim] by complex multiplication in float64."""
    pairs = len(frequencies)
    x = np.asarray(x, np.float64)
    turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * np.outer(positions, frequencies))[:, None]
    return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], -1)


def attention(query, keys, values, view, frequencies, window=None, sinks=None):
    """One unrotated query [head, dim] over unrotated keys, each freshly encoded at its position in `view`."""
    now = max(view.values())
    indices = [index for index, at in view.items() if window is None or now - at < window]
    group = len(query) // keys.shape[1]
    seen = rotated(keys[indices], [view[index] for index in indices], frequencies).repeat(group, 1)
    scores = np.einsum("hd,shd->hs", rotated(query[None], [now], frequencies)[0], seen) / np.sqrt(query.shape[-1])
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None] - peak))
    return np.einsum("hs,shd->hd", weights / total, values[indices].repeat(group, 1))
