"""`akvjax bench`."""

import gc
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from akvjax.cli.errors import plain_errors
from akvjax.cli.options import PIPE, read_fields, require_places, write
from akvjax.errors import InputError

if TYPE_CHECKING:
    from akvjax.bench import Run, Workload

_ENGINE = "dtype", "load_format", "tp_size", "kv_cache_dtype", "max_total_tokens", "chunked_prefill_size"


def _shape(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="The workload")


def _engine(help: str) -> Any:
    return Option(help=help, rich_help_panel="An engine in this process, as for serve")


def bench(
    context: typer.Context,
    target: Annotated[
        str, Argument(help="A server's URL, whose key is read from OPENAI_API_KEY, or a model to run in this process.")
    ] = "http://127.0.0.1:30000/v1",
    mode: Annotated[
        list[str] | None, Option("--mode", "-m", help="full, trim, summary or drop. By default all.")
    ] = None,
    concurrency: Annotated[
        list[str] | None,
        Option("--concurrency", "-c", help="Agents at once, such as 1,4,16. By default 1,4 times --stretches."),
    ] = None,
    stretches: Annotated[int, Option(help="So many agents share each conversation's turns, for a shorter run.")] = 1,
    model: Annotated[str | None, Option(help="Needed unless the server has only one.")] = None,
    options: Annotated[
        str, Option(help="Other fields of every request to a server, in JSON. A null removes one.")
    ] = "{}",
    json_path: Annotated[Path | None, Option("--json", help="Write every figure here, or with -, print it.")] = None,
    plot: Annotated[Path | None, Option(help="Draw throughput and latency: .png, .svg or .pdf.")] = None,
    trajectories: Annotated[list[Path] | None, _shape("Files or folders of your own, as for analyze.")] = None,
    scale: Annotated[float, _shape("Multiplies each size that is not given. 16 is the paper's.")] = 1,
    seed: Annotated[int, _shape("Of the made-up conversations.")] = 0,
    turns: Annotated[int | None, _shape("Tool results in a conversation: 36.")] = None,
    keep: Annotated[int | None, _shape("The results that trim and drop leave: 12.")] = None,
    system: Annotated[int | None, _shape("Shared by all: 150.", "--system-tokens")] = None,
    task: Annotated[int | None, _shape("40.", "--task-tokens")] = None,
    message: Annotated[int | None, _shape("An assistant's, on average: 30.", "--message-tokens")] = None,
    result: Annotated[int | None, _shape("On average: 160.", "--result-tokens")] = None,
    reply: Annotated[int | None, _shape("What a request asks for: 32, or as recorded.", "--reply-tokens")] = None,
    summary: Annotated[int | None, _shape("128, or with trajectories 2048.", "--summary-tokens")] = None,
    summary_at: Annotated[int | None, _shape("In tokens: 3000, or with trajectories 48000.")] = None,
    dtype: Annotated[str | None, _engine("Of the weights.")] = None,
    load_format: Annotated[str | None, _engine("dummy gives random weights.")] = None,
    tp_size: Annotated[int | None, _engine("Devices to split over.")] = None,
    kv_cache_dtype: Annotated[str | None, _engine("Of the pool.")] = None,
    max_total_tokens: Annotated[
        int | None, _engine("The size of the pool. A small one puts it under pressure.")
    ] = None,
    chunked_prefill_size: Annotated[int | None, _engine("The most tokens in a step.")] = None,
) -> None:
    """Replay agents with full context, trimming, summaries and a rolling drop, and measure throughput and latency."""
    from akvjax.bench import modes, sweep

    given = {name: value for name, value in context.params.items() if value is not None}
    with plain_errors():
        require_places(json_path, plot, "bench")
        workload, fields = _workload(trajectories, scale, given), read_fields(options)
        settings: dict[str, Any] = {"modes": _listed(mode) or modes.MODES, "stretches": stretches}
        settings["concurrency"] = [int(n) if n.isdecimal() else n for n in _listed(concurrency)] or None
        most = max(sweep.planned(workload, **settings))[0]
        engine_options = {name: given[name] for name in _ENGINE if name in given}
        if "://" not in target:
            if re.match(r"[\w.-]+:\d+", target):
                raise InputError(f"{target} is no model. If it is a server, give http://{target}.")
            if fields or model:
                raise InputError(f"--model and --options are for a server, and {target} is no URL. Leave them out.")
            settings |= _in_process(target, max(most, 32), engine_options)
        elif engine_options:
            raise InputError(f"--{min(engine_options).replace('_', '-')} is for an engine. Give it to the server.")
        else:
            settings |= {"target": target, "model": model, "fields": fields}
        results = sweep.measure(workload=workload, progress=_tell, **settings)
        if results.runs:
            typer.echo(repr(results), err=json_path == PIPE)
        write(results, json_path, plot if results.runs else None)
    raise typer.Exit(int(bool(results.problems)))


def _listed(values: list[str] | None) -> list[str]:
    return ",".join(values or ()).replace(",", " ").split()


def _workload(trajectories: list[Path] | None, scale: float, given: dict[str, Any]) -> "Workload":
    from akvjax.bench.workload import MADE_UP, Workload

    if trajectories and (shaped := [name for name in MADE_UP if name in given]):
        raise InputError(f"Recorded trajectories have their own {shaped[0]}. Leave its option out.")
    shape = {
        name: given[name] for name in (*MADE_UP, "reply", "summary", "summary_at", "keep", "seed") if name in given
    }
    return replace((Workload.recorded(trajectories) if trajectories else Workload()).scaled(scale), **shape)


def _in_process(model: str, requests: int, options: dict[str, Any]) -> dict[str, Any]:
    from akvjax.chat.template import ChatTemplate
    from akvjax.models.capacity import take_most_of_each_card
    from akvjax.serving.engine import Engine

    take_most_of_each_card()
    template = ChatTemplate(model)
    typer.echo(f"Loading {model} and compiling", err=True)
    engine = Engine(model, max_running_requests=requests, **options)
    gc.freeze()  # as the server does
    return {"target": engine, "template": template, "model": model}


def _tell(outcome: "Run | str") -> None:
    if isinstance(outcome, str):
        typer.echo(f"error: {outcome}", err=True)
    else:
        rate = f"{outcome.output_tokens_per_second:,.1f} output tokens/s"
        typer.echo(f"{outcome.mode} at concurrency {outcome.concurrency}: {rate}, in {outcome.seconds:.0f} s", err=True)
