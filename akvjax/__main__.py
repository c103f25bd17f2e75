"""`python -m akvjax` is the `akvjax` command."""

from akvjax.cli import app

app(prog_name="akvjax")
