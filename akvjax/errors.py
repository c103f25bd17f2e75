"""The package's errors, and the checks that refuse input which cannot be honoured."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from types import UnionType
from typing import Any, cast

TOO_LONG = "The requested token count exceeds the model's maximum context length."
"""Clients such as LiteLLM know this refusal by these words, and retry any other."""


class InputError(ValueError):
    """Bad input. The message names the value and the remedy; `param` and `code` fill OpenAI's error object."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineDiedError(RuntimeError):
    """An engine could not recover from a failed step, and serves no more."""


@contextmanager
def naming(param: str | None) -> Iterator[None]:
    """Within this, an `InputError` that names no field is about `param`."""
    try:
        yield
    except InputError as error:
        error.param = error.param or param
        raise


def position_limit_error(
    needed: int, limit: int, remedy: str = "Drop entries and repos before that point"
) -> InputError:
    """The refusal of input that needs more RoPE positions than the model has."""
    message = f"{TOO_LONG} It needs {needed} positions, but the model's limit is {limit}. {remedy}."
    return InputError(message, code="context_length_exceeded")


def require_type(value: object, kind: type | UnionType, remedy: str) -> None:
    """Refuse an argument of the wrong kind, which would otherwise fail far from the mistake."""
    if not isinstance(value, kind):
        raise InputError(f"A {type(value).__name__} cannot be used here. {remedy}.")


def require_number(name: str, value: Any, low: float, high: float) -> None:
    """Refuse a value outside low..high. If `low` is an integer, so must the value be."""
    kind, noun = (Integral, "an integer") if isinstance(low, int) else (Real, "a number")
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= cast(float, value) <= high:
        limits = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise InputError(f"{name} is {value!r:.80}. Give {noun} {limits}.", param=name)
