"""Measures rows in child processes, within a budget of time.

A fault on a GPU spoils all later work in its process, and a kernel that hangs cannot be interrupted. So this process
never starts a back end, and after a failed row a new child takes over the rest.
"""

import argparse
import multiprocessing
import os
import re
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.report import Figures, Report, Rows, Target

_OUT_OF_TIME = {"skipped": "the time budget ran out"}
_GRACE = 5  # seconds for a child to let go of its device


class Skip(Exception):
    """What the row measures does not exist here. The message says why."""


@dataclass(frozen=True)
class Group:
    """Rows that share a process. The functions must be picklable."""

    name: str
    """That of the row which records the start."""
    start: Callable[[], tuple[Any, Figures]]
    """Gives what each row is called with, and figures of its own."""
    rows: dict[str, Callable[[Any], Figures]]
    start_limit: float = 60
    row_limit: float = 60
    """Seconds after which a row is taken to hang."""


def command_line(description: str, output: str) -> argparse.ArgumentParser:
    """A parser of the options that `run` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=output, help=f"rewritten after each row (default: {output})")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows whose names match this expression")
    parser.add_argument("--budget", type=float, default=460, metavar="SECONDS", help="later rows are skipped (460)")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which a CPU finishes in under a minute")
    return parser


def run(groups: list[Group], targets: list[Target], unlike: Callable[[Rows], str], options: argparse.Namespace) -> int:
    """Measure the groups in order, and report. Gives the exit status."""
    deadline, groups = time.monotonic() + options.budget, _matching(groups, options.only)
    names = [name for group in groups for name in (group.name, *group.rows)]
    settings = {name: value for name, value in vars(options).items() if name != "output"}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    report = Report(options.output, settings, names, targets, unlike)
    for group in groups:
        _measure(group, report, deadline)
    return report.conclude()


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise SystemExit(f"--only {text!r} is not a regular expression: {error}.") from error


def _matching(groups: list[Group], text: str) -> list[Group]:
    matches = pattern(text).search
    chosen = [replace(group, rows={name: row for name, row in group.rows.items() if matches(name)}) for group in groups]
    if not any(group.rows for group in chosen):
        names = "\n".join(name for group in groups for name in group.rows)
        raise SystemExit(f"--only {text!r} matches none of the rows, which are:\n{names}")
    return [group for group in chosen if group.rows]


def _measure(group: Group, report: Report, deadline: float) -> None:
    waiting, excuse = deque(group.rows), _OUT_OF_TIME
    if time.monotonic() >= deadline:
        report.record(group.name, excuse)
    while waiting and time.monotonic() < deadline:
        with closing(_Child(group.start, [group.rows[name] for name in waiting], deadline)) as child:
            report.record(group.name, started := child.receive(group.start_limit))
            if "failed" in started or "skipped" in started:
                excuse = {"skipped": started.get("skipped", f"{group.name} failed")}
                break
            while waiting:
                report.record(waiting.popleft(), figures := child.receive(group.row_limit))
                if "failed" in figures or figures is _OUT_OF_TIME:
                    break
    for name in waiting:
        report.record(name, excuse)


class _Child:
    def __init__(self, start: Callable[[], Any], rows: list[Callable[[Any], Figures]], deadline: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._results, sender = context.Pipe(duplex=False)
        self._process, self._deadline = context.Process(target=_serve, args=(start, rows, sender)), deadline
        self._process.start()
        sender.close()  # so that the child's death ends the pipe

    def receive(self, limit: float) -> Figures:
        """The next row, with the seconds that it took, or else what became of it."""
        begun = time.monotonic()
        left = self._deadline - begun
        if not self._results.poll(max(min(limit, left), 0)):
            self._process.kill()
            return _OUT_OF_TIME if left < limit else {"failed": f"it did not end within {limit:g} s"}
        try:
            figures = self._results.recv()
        except EOFError:
            self._process.join(_GRACE)
            return {"failed": f"its process died, with exit status {self._process.exitcode}"}
        return figures if "skipped" in figures else figures | {"took s": round(time.monotonic() - begun, 1)}

    def close(self) -> None:
        self._process.join(_GRACE)
        self._process.kill()
        self._process.join(_GRACE)
        self._results.close()


def _serve(start: Callable[[], Any], rows: list[Callable[[Any], Figures]], results: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        subject, figures = start()
        results.send(figures)
        for row in rows:
            try:
                results.send(row(subject))
            except Skip as reason:
                results.send({"skipped": str(reason)})
    except Skip as reason:
        results.send({"skipped": str(reason)})
    except Exception as error:
        traceback.print_exc()
        results.send({"failed": f"{type(error).__name__}: {error}"[:500]})


def _end_with_parent() -> None:
    """Or a child whose parent was killed would keep the device."""
    multiprocessing.parent_process().join()
    os._exit(1)
