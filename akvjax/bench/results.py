"""`Results`: a benchmark's runs, as a table, as JSON and as a plot."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from akvjax.bench.driver import Run
from akvjax.bench.modes import MODES
from akvjax.bench.workload import MADE_UP, Workload
from akvjax.chat.messages import Json
from akvjax.study.tables import Shown, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADINGS = "mode", "agents", "output tokens/s", "P50 s", "P95 s", "first P50 s", "first P95 s", "tokens computed"
_PANELS = {
    "output_tokens_per_second": "output tokens a second",
    "p95_latency": "P95 latency, seconds",
    "p50_first_token": "P50 first token, seconds",
}


@dataclass(frozen=True, repr=False)
class Results(Shown):
    target: str
    workload: Workload
    stretches: int
    runs: list[Run]
    problems: list[str]
    """Why each run that is missing failed."""

    def best(self, mode: str) -> Run:
        """The mode's run with the most throughput."""
        return max((run for run in self.runs if run.mode == mode), key=lambda run: run.output_tokens_per_second)

    def table(self) -> Table:
        rows = []
        for run in self.runs:
            times = run.p50_latency, run.p95_latency, run.p50_first_token, run.p95_first_token
            computed = "not reported" if run.computed_tokens is None else f"{run.computed_tokens:,}"
            rate = f"{run.output_tokens_per_second:,.1f}"
            rows.append([run.mode, str(run.concurrency), rate, *(f"{seconds:.3f}" for seconds in times), computed])
        return Table(_HEADINGS, rows, "\n".join([self.target, *self._comparisons()]))

    def to_json(self) -> Json:
        shape = {field.name: getattr(self.workload, field.name) for field in fields(Workload)}
        shape |= dict.fromkeys(MADE_UP if self.workload.trajectories else ())
        shape["trajectories"] = [trajectory.name for trajectory in self.workload.trajectories]
        runs = [run._asdict() for run in self.runs]
        settings = {"bench": self.target, "workload": shape, "stretches": self.stretches}
        return settings | {"runs": runs, "problems": self.problems}

    def plot(self) -> "Figure":
        """Throughput, latency and time to first token: a bar for each mode at each concurrency."""
        from akvjax.study.figures import literal, panels

        figure, axes = panels(len(_PANELS), width=3.8)
        modes, levels = self._modes(), sorted({run.concurrency for run in self.runs})
        for axis, (name, label) in zip(axes, _PANELS.items(), strict=True):
            for number, mode in enumerate(modes):
                runs, width = [run for run in self.runs if run.mode == mode], 0.8 / len(modes)
                places = [levels.index(run.concurrency) + (number + 0.5) * width - 0.4 for run in runs]
                axis.bar(
                    places, [getattr(run, name) for run in runs], width, label=mode, color=f"C{[*MODES].index(mode)}"
                )
            axis.set(xlabel="agents at once", ylabel=label, xticks=range(len(levels)), xticklabels=levels)
        figure.suptitle(literal(self.target[-120:]), fontsize="medium")
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=max(len(modes), 1))
        return figure

    def _modes(self) -> list[str]:
        return list(dict.fromkeys(run.mode for run in self.runs))

    def _comparisons(self) -> list[str]:
        if "drop" not in (modes := self._modes()):
            return []
        if not self.workload.trajectories and self.workload.keep >= self.workload.turns:
            return [f"Nothing was dropped or trimmed, since all {self.workload.turns} results are kept."]
        ours = self.best("drop")
        return [
            f"Against {theirs.mode} at its best concurrency, {theirs.concurrency}, drop at {ours.concurrency} has "
            f"{ours.output_tokens_per_second / theirs.output_tokens_per_second:.2f}× the throughput, and "
            f"{ours.p95_latency / theirs.p95_latency:.2f}× the P95 latency."
            for theirs in map(self.best, modes)
            if theirs.mode != "drop" and theirs.output_tokens
        ]
