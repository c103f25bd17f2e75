"""`python -m akvjax` is the `akvjax` command."""

from akvjax.cli import main

main()
