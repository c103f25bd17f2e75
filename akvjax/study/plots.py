"""The figure that each result's `plot` gives."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from akvjax.errors import require_number
from akvjax.study.figures import literal, panels

if TYPE_CHECKING:
    from akvjax.study.analysis import Analysis
    from akvjax.study.divergence import Effect
    from akvjax.study.gates import Learned
    from akvjax.study.improvement import Improvement
    from akvjax.study.profile import Profile

_STYLES = "-", "--", "-.", ":"  # policies often coincide, and one must not hide another


def plot_turns(analysis: "Analysis", trajectory: int | None) -> Figure:
    count = len(analysis.names)
    require_number("trajectory", 0 if trajectory is None else trajectory, 0, count - 1)
    figure, axes = panels(3, width=3.8, height=3.6)
    for number, (policy, each) in enumerate(analysis.requests.items()):
        chosen, prices = each if trajectory is None else [each[trajectory]], analysis.prices
        # Up to the median length: the few that go on longer would say more about themselves than about the policy.
        turns = int(np.median([requests.turn[-1] for requests in chosen]))
        series = []
        for requests in chosen:
            spent = np.cumsum(
                requests.computed * prices.input + requests.read * prices.cached + requests.completion * prices.output
            )
            lasts = requests.turn.searchsorted(np.arange(1, turns + 1), "right") - 1
            if requests.turn[-1] >= turns:
                series.append([requests.active[lasts], requests.next_position[lasts], spent[lasts] / 1e6])
        for axis, means in zip(axes, np.mean(series, 0), strict=True):
            label = literal(policy if len(policy) <= 40 else policy[:19] + "…" + policy[-20:])
            axis.plot(np.arange(1, turns + 1), means, _STYLES[number % 4], marker="o" * (turns == 1), label=label)
    if analysis.position_limit and analysis.position_limit < 1.2 * axes[1].get_ylim()[1]:
        axes[1].axhline(analysis.position_limit, color="grey", linewidth=0.8, label="position limit")
    for axis, name in zip(axes, ("active entries", "next position", "cost so far, dollars"), strict=True):
        axis.set(xlabel="turn", ylabel=name, ylim=(0, None))
        _whole(axis.xaxis)
    for axis in axes[:2]:
        axis.yaxis.set_major_formatter(EngFormatter(sep=""))
    whose = (
        analysis.names[trajectory or 0][-90:]
        if len(chosen) == 1
        else f"The mean of {len(series)} of {count} trajectories"
    )
    figure.suptitle(literal(whose), fontsize="medium")
    figure.legend(axes[1].lines, [line.get_label() for line in axes[1].lines], loc="outside lower center", ncols=5)
    return figure


def plot_effect(effect: "Effect") -> Figure:
    figure, (axis,) = panels(width=7)
    width = max(len(effect.indices) // 100, 1)
    for name, kl in ("dropped", effect.dropped), ("deleted", effect.deleted):
        starts = np.arange(0, len(kl), width)
        means = np.add.reduceat(kl, starts) / np.diff(starts, append=len(kl))
        axis.plot(effect.indices[starts], means, ".-", linewidth=0.8, label=f"{name}: mean {kl.mean():.3f}")
    axis.set(xlabel="token index" + f", in groups of {width}" * (width > 1), ylabel="KL from full context, nats")
    _whole(axis.xaxis)
    axis.legend()
    return figure


def plot_profile(profile: "Profile") -> Figure:
    figure, (ages, layers, heads) = panels(3, width=3.8, height=3.6)
    for number, role in enumerate(profile.roles):
        if profile.even[number].any():
            layers.plot(profile.share(role).mean(1), color=f"C{number}", label=role)
        if profile.even[number].any() and role != "sink":
            ages.plot(profile.by_age(role), ".-", color=f"C{number}")
    ages.axhline(1, color="grey", linewidth=0.8)
    ages.set(xlabel="age in turns", ylabel="attention against an even share", yscale="log")
    ages.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ages.yaxis.set_major_formatter("{x:g}×")
    ages.yaxis.set_minor_formatter(NullFormatter())
    layers.set(xlabel="layer", ylabel="share of attention", ylim=(0, None))
    results = "tool" if profile.share("tool").any() else "user"
    image = heads.imshow(profile.share(results).T, aspect="auto", origin="lower", vmin=0)
    heads.set(xlabel="layer", ylabel="head")
    figure.colorbar(image, label=f"share that {results} messages get")
    for axis in ages.xaxis, layers.xaxis, heads.xaxis, heads.yaxis:
        _whole(axis)
    figure.legend(loc="outside lower center", ncols=5)
    return figure


def plot_gates(learned: "Learned") -> Figure:
    figure, (gates, descent) = panels(2, width=4.8, height=3.6)
    replies, messages = learned.gates.shape
    box = -0.5, messages - 0.5, replies + 0.5, 0.5
    shades = colormaps["Blues"].with_extremes(bad="0.85")
    figure.colorbar(gates.imshow(learned.gates, shades, vmin=0, vmax=1, aspect="auto", extent=box), label="gate")
    drops = [(index, operation["after"]) for operation in learned.operations for index in operation["drop"]]
    rows = [1 + int(np.isnan(learned.gates[:, after]).sum()) for _, after in drops]
    gates.plot([index for index, _ in drops], rows, "x", color="C3", label="dropped from here on")
    gates.set(xlabel="message", ylabel="reply")
    gates.legend(loc="upper right")
    _whole(gates.xaxis, gates.yaxis)
    whole = learned.outcomes["full context"].read_tokens or 1
    descent.plot(*learned.steps.T, ".-", color="0.6", linewidth=0.8, label="soft gates, step by step")
    for name, outcome in learned.outcomes.items():
        descent.plot(outcome.kl, outcome.read_tokens / whole, "o", label=name)
    descent.axvline(learned.budget, color="grey", linestyle=":", label="budget")
    descent.set(xlabel="KL from full context, nats", ylabel="share of full context's reads", ylim=(0, 1.05))
    descent.locator_params("x", nbins=5)
    descent.legend(fontsize="small")
    return figure


def plot_improvement(improvement: "Improvement") -> Figure:
    figure, (train, held_out) = panels(2, width=4.8, height=3.6)
    progress, scores = improvement.progress, improvement.progress.scores
    rolling = improvement.rolling_drops
    unit = progress.baseline.cost or 1
    train.plot(
        [s.loss for s in scores.values()], [s.cost / unit for s in scores.values()], ".", color="0.6", label="trials"
    )
    ladder = [(score.loss, score.cost / unit) for score in rolling.values()]
    train.plot(*zip(*ladder, strict=True), "o-", color="C1", label="rolling drop, keeping N")
    for keep, point in zip(rolling, ladder, strict=True):
        train.annotate(str(keep), point, (4, 4), textcoords="offset points")
    best = scores[improvement.policy]
    train.plot(best.loss, best.cost / unit, "*", color="C2", markersize=12, label="improved")
    train.axvline(progress.baseline.loss, color="grey", linestyle=":")
    baseline = improvement.held_out["rolling drop"]
    for number, (name, score) in enumerate(improvement.held_out.items()):
        held_out.plot(
            score.loss, score.cost / (baseline.cost or 1), "oo*"[number], markersize=6 + 6 * (number == 2), label=name
        )
    saving, extra = improvement.saving, improvement.extra_loss
    if np.isfinite(saving.low):
        spreads = saving.high - saving.value, extra.high - extra.value
        held_out.errorbar(baseline.loss + extra.value, 1 - saving.value, *spreads, color="C2", label="95% intervals")
    for axis, title, score in (train, "training", progress.baseline), (held_out, "held out", baseline):
        axis.set(xlabel=progress.judge.measure, ylabel="cost against tuned rolling drop")
        axis.locator_params("x", nbins=5)
        axis.set_title(f"{len(score.costs)} {title}", fontsize="medium")
        axis.legend(fontsize="small")
    return figure


def _whole(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator("auto", integer=True))
