"""Python functions as tools."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from akvjax.agent.steps import Steps
from akvjax.chat.messages import Json
from akvjax.errors import InputError


class Function:
    """Annotations give the schema, and the docstring the description. What a `partial` binds is hidden."""

    def __init__(self, function: Callable[..., Any]) -> None:
        import pydantic  # here, so that policies and the engine need no web packages

        bound, inner = (function.keywords, function.func) if isinstance(function, partial) else ({}, function)
        self._function, self.name = function, getattr(function, "__name__", None) or _name(inner)
        try:
            listed = inspect.signature(function, follow_wrapped=inner is function).parameters.values()
            if any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in listed):
                raise TypeError("its arguments must all have names")
            named = [p for p in listed if p.kind is not p.VAR_KEYWORD and p.name not in bound]
            fields: Json = {  # under other names, since a model reserves some
                f"field_{p.name}": (
                    Annotated[
                        Any if p.annotation is p.empty else p.annotation, pydantic.Field(validation_alias=p.name)
                    ],
                    ... if p.default is p.empty else p.default,
                )
                for p in named
            }
            takes_more = any(p.kind is p.VAR_KEYWORD for p in listed) and not bound
            config = pydantic.ConfigDict(extra="allow" if takes_more else "forbid")
            self._arguments = pydantic.create_model(self.name, __config__=config, __module__=inner.__module__, **fields)
            parameters = self._arguments.model_json_schema()
        except (AttributeError, NameError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{function!r:.80} cannot be a tool: {str(error).splitlines()[0]}") from error
        self._own_defaults = {p.name for p in named if not isinstance(p.default, pydantic.fields.FieldInfo)}
        for part in (parameters, *parameters["properties"].values()):
            part.pop("title", None)  # it only repeats the name
        description = {"description": inspect.getdoc(inner) or "", "parameters": parameters}
        self.schema: Json = {"type": "function", "function": {"name": self.name, **description}}

    def call(self, arguments: str) -> Steps[str]:
        """The result as text. An error is a result too, so that the model can try again."""
        try:
            given = json.loads(arguments or "{}")
            checked = {name.removeprefix("field_"): value for name, value in self._arguments.model_validate(given)}
            passed = {name: value for name, value in checked.items() if name in given or name not in self._own_defaults}
            text = _as_text((yield partial(self._function, **passed)))
        except Exception as error:
            text = f"Error: {type(error).__name__}: {error}"
        return text.encode(errors="replace").decode()  # a file's name, for one, can hold half characters


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _as_text(result: Any) -> str:
    from pydantic_core import to_jsonable_python

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value, fallback=str)

    result = plain(result) if isinstance(result, bytes) else result
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=plain)
