"""The `akvjax` command."""

import os
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from akvjax import __version__
from akvjax.cli.analyze import analyze
from akvjax.cli.bench import bench
from akvjax.cli.errors import plain_errors
from akvjax.cli.evaluate import evaluate

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that models are unavailable without torch

app = typer.Typer(
    help="Cache engineering for agents: drop and reposition KV entries instead of prefilling again.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"akvjax {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    pass


@app.command()
def serve(
    context: typer.Context,
    model: Annotated[str, Argument(help="A Hugging Face hub id, or a folder of safetensors.")],
    host: Annotated[str, Option(help="The address to listen on. Beyond loopback it needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 30000,
    api_key: Annotated[
        list[str] | None, Option(envvar="AKVJAX_API_KEY", help="Repeat it for several tenants, who share no cache.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Serve anyone who can reach the host, with no key.")
    ] = False,
    dtype: Annotated[str, Option(help="Of the weights: auto, bfloat16, float16 or float32.")] = "auto",
    tp_size: Annotated[int, Option("--tp-size", "--tp", "--tensor-parallel-size", help="Devices to split over.")] = 1,
    kv_cache_dtype: Annotated[str, Option(help="Of the pool: auto, fp8_e4m3, fp8_e5m2, or as --dtype.")] = "auto",
    max_total_tokens: Annotated[int | None, Option(help="The size of the KV pool.")] = None,
    mem_fraction_static: Annotated[float | None, Option(help="The share of memory for weights and pool.")] = None,
    max_running_requests: Annotated[int, Option(help="The most requests in a step.")] = 32,
    chunked_prefill_size: Annotated[int, Option(help="The most tokens in a step.")] = 512,
    attention_backend: Annotated[str, Option(help="auto, cpu, hopper, ampere, tpu or reference.")] = "auto",
    load_format: Annotated[str, Option(help="auto, safetensors, or dummy for random weights.")] = "auto",
    tokenizer_path: Annotated[str | None, Option(help="Take the tokenizer and chat template from here.")] = None,
    served_model_name: Annotated[str | None, Option(help="The name in responses and /v1/models.")] = None,
    cache_policy: Annotated[
        str | None, Option(help="For requests with no cache field: rolling_drop:KEEP, or a cache_policy in JSON.")
    ] = None,
    max_queued_requests: Annotated[int, Option(help="The most that wait. More get status 429.")] = 1024,
    max_body_bytes: Annotated[int, Option(help="Larger requests get status 413.")] = 2**24,
    drain_timeout: Annotated[float, Option(help="Seconds for requests to end after SIGTERM.")] = 60,
    watchdog_timeout: Annotated[float, Option(help="Seconds after which a step is taken to hang.")] = 300,
    log_level: Annotated[str, Option(help="debug, info (a line for each request), warning or error.")] = "info",
) -> None:
    """Serve a model over OpenAI's chat API, with cache operations."""
    from akvjax.serving import server

    with plain_errors():
        server.serve(**context.params)


@app.command()
def demo(
    model: Annotated[str, Argument(help="An instruction-tuned model.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Play one agent conversation with full context, trimmed text and rolling drop, and compare them."""
    from akvjax.demo import run_demo

    with plain_errors():
        run_demo(model)


app.command()(analyze)
app.command()(bench)
app.command("eval")(evaluate)


def main() -> None:
    """No command needs torch, but transformers would take seconds to import it if it could."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    app(prog_name="akvjax")
