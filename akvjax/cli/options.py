"""The options that several commands have: `--options`, `--json` and `--plot`."""

import json
from pathlib import Path
from typing import Any

import typer

from akvjax.errors import InputError

PIPE = Path("-")


def read_fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise InputError(f'--options is {text!r:.80}. Give a JSON object, such as {{"top_p": 0.95}}.')
    return fields


def require_places(json_path: Path | None, plot: Path | None, command: str) -> None:
    """Before the work, so that a slip costs neither time nor a trajectory."""
    from akvjax.study.trajectories import written_by

    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot draw to {plot}. Give a name that ends in .png, .svg or .pdf.")
    for path in filter(None, (json_path, plot)):
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Give a file's name.")
    if json_path and json_path.is_file() and json_path.stat().st_size and written_by(json_path) != command:
        raise InputError(f"{json_path} exists, and akvjax {command} did not write it. Give --json another name.")


def write(result: Any, json_path: Path | None, plot: Path | None) -> None:
    try:
        if json_path:
            text = json.dumps(result.to_json(), separators=(",", ":"))
            typer.echo(text) if json_path == PIPE else json_path.write_text(text + "\n")
        if plot:
            result.plot().savefig(plot)
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}.") from error
