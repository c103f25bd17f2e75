"""Python functions as tools."""

import inspect
import json
from functools import partial
from typing import Any

from akvjax.agent.steps import Steps
from akvjax.chat.messages import Json
from akvjax.errors import InputError


class Function:
    """The schema comes from the function's annotations, and the description from its docstring."""

    def __init__(self, function: Any) -> None:
        import pydantic  # here, so that policies and the engine need no web packages

        try:
            self.name, self._checked = function.__name__, pydantic.validate_call(function)
            parameters = pydantic.TypeAdapter(function).json_schema()
        except (AttributeError, TypeError, RuntimeError) as error:
            raise InputError(f"{function!r} cannot be a tool. Give a function whose arguments are JSON.") from error
        if parameters.get("type") != "object":
            raise InputError(f"{self.name} cannot be a tool. Give it arguments that can all be passed by name.")
        for field in parameters.get("properties", {}).values():
            field.pop("title", None)  # it only repeats the name
        description = {"description": inspect.getdoc(function) or "", "parameters": parameters}
        self.schema: Json = {"type": "function", "function": {"name": self.name, **description}}

    def call(self, arguments: str) -> Steps[str]:
        """The result as text. An error is a result too, so that the model can try again."""
        from pydantic_core import to_json

        try:
            result = yield partial(self._checked, **json.loads(arguments or "{}"))
        except Exception as error:
            result = f"Error: {type(error).__name__}: {error}"
        text = result if isinstance(result, str) else to_json(result, fallback=str, bytes_mode="base64").decode()
        return text.encode(errors="replace").decode()  # a file's name, for one, can hold half characters
