"""`learn_drops`: the drops that read least while predictions stay within a budget, found by gradient descent.

Each message has a gate, a sigmoid of its lifetime against its age. The gate's logarithm is added to every score against
that message, so a gate of 1 keeps it and a gate of 0 is exactly a drop.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from akvjax.agent.context import Context, Target
from akvjax.agent.policy import CachePolicy
from akvjax.attention import reference
from akvjax.attention.plan import FIRST_QUERY, Plan, padded
from akvjax.cache.forward import plan_for, run
from akvjax.cache.timeline import Timeline
from akvjax.chat.operations import MessageOperation, droppable
from akvjax.chat.template import ChatTemplate
from akvjax.errors import require_number, require_type
from akvjax.models.decoder import Decoder
from akvjax.study.divergence import ROWS, divergence
from akvjax.study.judges import Replay
from akvjax.study.tables import Shown, Table
from akvjax.study.tokenised import Tokenised

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHARPNESS = 4.0  # a gate is at 6% once its message is twice as old as its lifetime
_FIRST_LIFETIME = 2.5  # replies


class Outcome(NamedTuple):
    operations: list[MessageOperation]
    """As a request's `cache` field."""
    kl: float
    read_tokens: int
    """From the cache, by all requests."""


@dataclass(frozen=True, repr=False)
class Learned(Shown):
    outcomes: dict[str, Outcome]
    """Of "full context", of the "rule" if that was the budget, and of the "learned" drops, each from a real pass."""
    budget: float
    gates: Float[np.ndarray, "reply message"]
    """Before rounding. NaN for a message that comes after the reply."""
    steps: Float[np.ndarray, "step 2"]
    """The KL and the share of reads that the soft gates had at each step."""

    @property
    def operations(self) -> list[MessageOperation]:
        return self.outcomes["learned"].operations

    def table(self) -> Table:
        whole = self.outcomes["full context"].read_tokens or 1
        rows = [
            [name, f"{kl:.4f}", f"{read:,}", f"{read / whole:.0%}"] for name, (_, kl, read) in self.outcomes.items()
        ]
        return Table(["", "KL", "tokens read", "of full context's"], rows, f"The budget is {self.budget:.4f} nats.")

    def plot(self) -> "Figure":
        from akvjax.study.plots import plot_gates

        return plot_gates(self)


def learn_drops(
    model: Decoder,
    template: ChatTemplate,
    trajectory: Any,
    budget: float | CachePolicy = 0.05,
    *,
    target: Target = "both",
    steps: int = 16,
    learning_rate: float = 0.25,
) -> Learned:
    """`budget` is a mean KL over the replies' tokens in nats, or a policy, whose KL on this trajectory it then is.

    The result always keeps to it. The gates see the replies to come, as no policy can, so they show the room that a
    rule leaves. Like a policy, they drop only `target` messages, and only once the model has replied after them.
    """
    require_type(model, Decoder, "Give a model from akvjax.load")
    require_number("steps", steps, 1, math.inf)
    require_number("learning_rate", learning_rate, 0.0, math.inf)
    replay = Replay(model, Tokenised(template, trajectory))
    gates = Gates(replay, target)

    def outcome(operations: list[MessageOperation]) -> Outcome:
        return Outcome(operations, replay.kl(operations), int(replay.ledger.with_operations(operations).read.sum()))

    outcomes = {"full context": outcome([])}
    if isinstance(budget, CachePolicy):
        outcomes["rule"] = outcome(replay.operations(budget))
        budget = outcomes["rule"].kl
    require_number("budget", budget, 0.0, math.inf)
    lifetimes, trace = _train(gates, budget, steps, learning_rate)
    outcomes["learned"] = outcome(gates.rounded(lifetimes, lambda operations: replay.kl(operations) <= budget))
    soft = np.where(gates.ages >= 0, np.exp(gates.logarithms(lifetimes)), np.nan)
    return Learned(outcomes, budget, soft, np.array(trace))


class Gates:
    """The gates of one trajectory, as functions of the logarithms of its messages' lifetimes."""

    def __init__(self, replay: Replay, target: Target) -> None:
        tokens, self._replay, replies = replay.tokens, replay, np.array(replay.tokens.replies)
        context = Context(tokens.messages, tokens.trajectory.roles, None)
        for _ in tokens.messages:
            context.advance()
        messages = np.arange(len(tokens.messages))
        self.ages = np.arange(len(replies))[:, None] - replies.searchsorted(messages, "right")
        """How many replies had seen each message before each reply."""
        self._gated = (self.ages > 0) & np.isin(messages, list(context.candidates(target)))
        self._lengths = np.array([len(droppable(span)) for span in tokens.spans])
        starts = [tokens.spans[reply].start for reply in replies]
        segments = zip([0, *starts], [*starts, len(tokens.ids)], strict=True)
        self._plan = plan_for(Timeline(replay.plain), segments)
        # Row and column 0 of the table of biases are for what comes before any reply, and before any message.
        self._rows = np.searchsorted(starts, np.asarray(self._plan.tiles)[:, FIRST_QUERY], "right")
        columns = np.searchsorted([droppable(span).start for span in tokens.spans], np.arange(len(tokens.ids)), "right")
        self._columns = padded(columns, len(self._plan.positions))

    def logarithms(self, lifetimes: Float[Array, "message"]) -> Float[Array, "reply message"]:
        return jnp.where(self._gated, jax.nn.log_sigmoid(_SHARPNESS * (lifetimes - np.log(self.ages.clip(min=1)))), 0)

    def reads(self, lifetimes: Float[Array, "message"]) -> Float[Array, ""]:
        """As a share of full context's. What a reply still sees is read by the request after it."""
        lengths = self._lengths * (self.ages >= 0)[:-1]
        return (jnp.exp(self.logarithms(lifetimes))[:-1] * lengths).sum() / max(lengths.sum(), 1)

    def kl(self, logarithms: Float[Array, "reply message"]) -> Float[Array, ""]:
        replay, predictors = self._replay, self._replay.tokens.predictors
        bias = jnp.pad(logarithms, [(1, 0), (1, 0)])[np.ix_(self._rows, self._columns)]
        hidden = run(replay.model, replay.plain, Partial(_attend, plan=self._plan, bias=bias))[0]
        both = jnp.pad(jnp.stack([replay.full, hidden[predictors]]), [(0, 0), (0, -len(predictors) % ROWS), (0, 0)])
        return _total(replay.model.logits, both.reshape(2, -1, ROWS, both.shape[-1])) / len(predictors)

    def rounded(self, lifetimes: Array, fits: Callable[[list[MessageOperation]], bool]) -> list[MessageOperation]:
        """The gates that are most nearly shut become drops, as many as fit."""
        margins = np.where(self._gated, np.asarray(lifetimes) - np.log(self.ages.clip(min=1)), np.inf)
        levels = [-np.inf, *np.unique(margins[self._gated])]
        # The first level drops nothing, and any other that this search ends on has been tried.
        last = bisect_left(levels, True, 1, key=lambda level: not fits(self.operations(margins <= level))) - 1
        return self.operations(margins <= levels[last])

    def operations(self, shut: Bool[np.ndarray, "reply message"]) -> list[MessageOperation]:
        """Each message is dropped just before the first reply for which its gate is shut."""
        fresh = zip(self._replay.tokens.replies, np.diff(shut, axis=0, prepend=False), strict=True)
        drops = {reply - 1: np.flatnonzero(row).tolist() for reply, row in fresh}
        return [{"after": after, "drop": drop, "reposition": False} for after, drop in drops.items() if drop]


def _train(gates: Gates, budget: float, steps: int, learning_rate: float) -> tuple[Array, list[tuple[float, float]]]:
    lifetimes = jnp.full(gates.ages.shape[1], math.log(_FIRST_LIFETIME))
    optimiser = optax.adam(optax.cosine_decay_schedule(learning_rate, steps, 0.2), b1=0.5, b2=0.9, eps=1e-12)
    state, trace = optimiser.init(lifetimes), []
    for _ in range(steps):
        kl, harm = jax.value_and_grad(lambda lifetimes: gates.kl(gates.logarithms(lifetimes)))(lifetimes)
        reads, gain = jax.value_and_grad(gates.reads)(lifetimes)
        # A Lagrange multiplier that makes the two pulls equal at the budget, and needs no steps of its own to settle.
        weight = jnp.abs(gain).sum() / (jnp.abs(harm).sum() + 1e-12) * jnp.clip(kl / (budget + 1e-12), 0.1, 10) ** 2
        updates, state = optimiser.update(gain + weight * harm, state)
        lifetimes = jnp.asarray(optax.apply_updates(lifetimes, updates))
        trace.append((float(kl), float(reads)))
    return lifetimes, trace


def _attend(query: Array, key: Array, value: Array, _: None, *, plan: Plan, **options: Any) -> tuple[Array, None]:
    return reference.read(query, jnp.stack([key, value]).swapaxes(1, 2), plan, **options), None


@jax.jit
def _total(logits: Any, both: Float[Array, "2 batch token hidden"]) -> Float[Array, ""]:
    """A batch's logits are made again for the gradient, so that there is no tokens × vocabulary array."""
    return jax.lax.map(jax.checkpoint(lambda pair: divergence(logits, *pair).sum()), tuple(both)).sum()
