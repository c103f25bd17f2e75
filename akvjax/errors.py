"""The error for input that cannot be honoured."""


class InputError(ValueError):
    """Bad input. The message names the value and the remedy; `param` and `code` fill OpenAI's error object."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def position_limit_error(
    needed: int, limit: int, remedy: str = "Drop entries and repos before that point"
) -> InputError:
    """The refusal of input that needs more RoPE positions than the model has."""
    message = f"This needs {needed} positions, but the model's limit is {limit}. {remedy}."
    return InputError(message, code="context_length_exceeded")
