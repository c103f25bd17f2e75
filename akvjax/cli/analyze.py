"""`akvjax analyze`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from akvjax.cli.errors import plain_errors
from akvjax.cli.options import PIPE, require_places, write

_POLICY = (
    "Repeat it for each: full, trim:KEEP, summary:AT, rolling_drop:KEEP, or a cache_policy as JSON or a .json file. "
    "By default, full, trim:12, summary:48000 and rolling_drop:12."
)


def analyze(
    files: Annotated[list[Path], Argument(help="JSON, JSONL or .traj files of trajectories, or folders of them.")],
    tokenizer: Annotated[
        str, Option("--tokenizer", "--model", help="A hub id or a folder with a chat template. No weights are fetched.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    policy: Annotated[list[str] | None, Option("--policy", "-p", help=_POLICY)] = None,
    prices: Annotated[
        str, Option(help="minimax-m2.7, gpt-oss-120b, or INPUT,CACHED,OUTPUT in dollars a million tokens.")
    ] = "minimax-m2.7",
    position_limit: Annotated[int | None, Option(help="By default, the model's.")] = None,
    cached_replies: Annotated[
        bool, Option("--cached-replies", help="The server wrote the replies, so they are not computed again.")
    ] = False,
    summary_tokens: Annotated[int, Option(help="The length that a summary is taken to have.")] = 500,
    json_path: Annotated[Path | None, Option("--json", help="Write every count here, or with -, print it.")] = None,
    plot: Annotated[
        Path | None, Option(help="Draw active size, position and cost by turn: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Work out what each policy and baseline would compute, read and cost on recorded trajectories."""
    from akvjax.chat.template import ChatTemplate
    from akvjax.study import analysis

    with plain_errors():
        require_places(json_path, plot, "analyze")
        result = analysis.analyze(
            ChatTemplate(tokenizer),
            files,
            policy or analysis.PAPERS,
            prices=prices,
            position_limit=position_limit,
            cached_replies=cached_replies,
            summary_tokens=summary_tokens,
        )
        piped = json_path == PIPE
        for problem in result.problems:
            typer.echo(f"error: {problem}", err=True)
        typer.echo(f"{result!r}\nThe tokenizer is {tokenizer}'s.", err=piped)
        write(result, json_path, plot)
    raise typer.Exit(int(bool(result.problems)))
