"""Bad input ends a command with its message, and no traceback."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from akvjax.errors import EngineDiedError, InputError


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    except EngineDiedError:  # which has been logged
        os._exit(1)  # a step that hangs would keep JAX from shutting down
