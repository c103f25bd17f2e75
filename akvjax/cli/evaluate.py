"""`akvjax eval`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from akvjax.cli.errors import plain_errors
from akvjax.cli.options import read_fields
from akvjax.errors import InputError, require_number

if TYPE_CHECKING:
    from akvjax.study.evaluation.scores import Evaluation
    from akvjax.study.evaluation.tasks import Task

_LOOKUP_TASKS, _RESULTS = 20, Path("results/eval.jsonl")


def evaluate(
    tasks: Annotated[str, Argument(help="lookup, or a JSON, JSONL or CSV file of questions and answers.")] = "lookup",
    corpus: Annotated[Path | None, Option(help="The documents for those questions: a file or a folder.")] = None,
    policy: Annotated[
        list[str] | None,
        Option(
            "--policy",
            "-p",
            help="Once for each: full, trim:KEEP, summary:AT, rolling_drop:KEEP, drop_context, semantic_drop, or a "
            "cache_policy in JSON. By default full and rolling_drop, keeping 3 for lookup and otherwise 12.",
        ),
    ] = None,
    base_url: Annotated[
        str, Option(envvar="OPENAI_BASE_URL", help="The endpoint. Its key is read from OPENAI_API_KEY.")
    ] = "http://127.0.0.1:30000/v1",
    model: Annotated[str | None, Option(help="Needed unless the endpoint has only one.")] = None,
    count: Annotated[int | None, Option(help=f"Only the first so many tasks. For lookup, {_LOOKUP_TASKS}.")] = None,
    seed: Annotated[int, Option(help="Of the lookup tasks.")] = 0,
    results: Annotated[Path, Option(help="Each run is added to this file, and is not done again.")] = _RESULTS,
    concurrency: Annotated[int, Option(help="How many runs go on at once.")] = 8,
    max_turns: Annotated[int | None, Option(help="By default 100, and for lookup 14.")] = None,
    max_tokens: Annotated[int | None, Option(help="Of each reply.")] = None,
    temperature: float = 0.0,
    options: Annotated[str, Option(help='Other fields of every request, in JSON: {"top_p": 0.95}.')] = "{}",
    prices: Annotated[str, Option(help="A name, or INPUT,CACHED,OUTPUT in dollars a million tokens.")] = "minimax-m2.7",
    tokenizer: Annotated[str | None, Option(help="Counts a policy's tokens, where the server cannot.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Run tasks under each policy against an endpoint, and compare pass rate, cost and turns."""
    from openai import OpenAI
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from akvjax.agent.cost import read_prices
    from akvjax.chat.template import ChatTemplate
    from akvjax.study.evaluation import runner
    from akvjax.study.naming import read_policies

    with plain_errors():
        if not base_url.startswith(("http://", "https://")):
            raise InputError(f"--base-url is {base_url!r:.80}. Give one such as http://127.0.0.1:30000/v1.")
        policies = read_policies(policy or ["full", f"rolling_drop:{3 if tasks == 'lookup' else 12}"])
        settings: dict[str, Any] = {"model": model, "results": results, "concurrency": concurrency}
        settings |= {
            "max_turns": max_turns,
            "prices": read_prices(prices),
            "template": tokenizer and ChatTemplate(tokenizer),
        }
        fields: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens} | _options(options, [*settings])
        listed = _tasks(tasks, corpus, count, seed)
        client = OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY") or "unused", max_retries=4)
        columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
        try:
            with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
                runs = bar.add_task("runs")
                settings["progress"] = lambda done, total: bar.update(runs, completed=done, total=total)
                found = runner.evaluate(client, listed, policies, **settings, **fields)
        except runner.EndpointError as error:
            if error.evaluation:
                _show(error.evaluation, as_json)
            raise InputError(str(error)) from None
        except KeyboardInterrupt:
            print(f"Stopped. Finished runs are in {results}, and the same command does the rest.", file=sys.stderr)
            raise typer.Exit(130) from None
    _show(found, as_json)
    print(f"The runs and their transcripts are in {results}", file=sys.stderr)


def _tasks(source: str, corpus: Path | None, count: int | None, seed: int) -> "list[Task]":
    from akvjax.study.evaluation.lookup import lookup_tasks
    from akvjax.study.evaluation.questions import read_tasks

    if count is not None:
        require_number("--count", count, 1, float("inf"))
    if source == "lookup":
        if corpus:
            raise InputError("The lookup task has no corpus. Give a file of questions too, or leave --corpus out.")
        return lookup_tasks(count or _LOOKUP_TASKS, seed)
    if not corpus:
        raise InputError(f"The questions in {source} need documents to search. Give --corpus, or use lookup.")
    return read_tasks(source, corpus)[:count]


def _options(text: str, taken: list[str]) -> dict[str, Any]:
    fields = read_fields(text)
    if clash := fields.keys() & {*taken, "client", "tasks", "policies", "grade", "progress"}:
        raise InputError(f"--options has {min(clash)!r}, which is not for it to set. Leave it out, and see --help.")
    return fields


def _show(evaluation: "Evaluation", as_json: bool) -> None:
    print(json.dumps(evaluation.to_json(), indent=1) if as_json else evaluation)
