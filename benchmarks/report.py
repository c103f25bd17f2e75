"""Rows of figures and the targets that they are held to, printed and kept in a JSON file."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
"""One row, by unit. If it was not measured, it holds only the reason, under "failed" or "skipped"."""
Rows = dict[str, Figures]


@dataclass(frozen=True)
class Target:
    name: str
    least: float
    """The ratio that meets it. More is always better."""
    measure: Callable[[Rows], Figures]
    """Gives the "ratio", and whatever else belongs beside it. A `KeyError` means that a figure is missing."""


class Report:
    """Every row is in the file from the start, so that even a run that is killed says what it did not reach.

    `unlike` says, of the rows so far, why they cannot be held to the targets, or is empty if they can.
    """

    def __init__(
        self, path: Path, settings: Figures, names: Iterable[str], targets: list[Target], unlike: Callable[[Rows], str]
    ) -> None:
        self.rows: Rows = {name: {"skipped": "the run ended before it"} for name in names}
        self._path, self._settings, self._targets, self._unlike = path, settings, targets, unlike
        self._write()

    def record(self, name: str, figures: Figures) -> None:
        self.rows[name] = figures
        self._write()
        print(f"{name:52} {_line(figures)}", flush=True)

    def conclude(self) -> int:
        """Print the targets. Gives the exit status, which a failed row sets and a missed target does not."""
        if failed := [name for name, figures in self.rows.items() if "failed" in figures]:
            print(f"\nFailed: {'; '.join(failed)}.")
        reason = self._unlike(self.rows)
        print(f"\nTargets, with no verdicts, since {reason}:" if reason else "\nTargets:")
        for name, outcome in self._outcomes().items():
            print(f"{name:60} {outcome.pop('verdict') or '':13} {_line(outcome)}")
        return int(bool(failed))

    def _outcomes(self) -> Rows:
        judged, outcomes = not self._unlike(self.rows), {}
        for target in self._targets:
            try:
                figures = target.measure(self.rows)
            except KeyError:
                figures, verdict = {}, "not measured"
            else:
                verdict = None if not judged else "met" if figures["ratio"] >= target.least else "missed"
            outcomes[target.name] = {"verdict": verdict, "at least": target.least} | figures
        return outcomes

    def _write(self) -> None:
        contents = {"settings": self._settings, "rows": self.rows, "targets": self._outcomes()}
        self._path.write_text(json.dumps(contents | {"no verdicts": self._unlike(self.rows) or None}, indent=2) + "\n")


def other_device(rows: Rows) -> str:
    """The targets are for an H100."""
    others = [figures["device"] for figures in rows.values() if "H100" not in figures.get("device", "H100")]
    return f"the device is {others[0]}, not an H100" if others else ""


def _line(figures: Figures) -> str:
    def text(figure: Any) -> str:
        return f"{float(f'{figure:.4g}'):g}" if isinstance(figure, float) else str(figure)

    return "  ".join(f"{unit}: {text(figure)}" for unit, figure in figures.items())
