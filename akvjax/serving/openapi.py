"""What /openapi.json says beyond the routes' signatures. Routes parse their own bodies, within `limits`."""

import math
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from akvjax import __version__
from akvjax.chat.messages import Json
from akvjax.serving import limits
from akvjax.serving.generation import RANGES
from akvjax.serving.schema import ChatRequest, TextRequest

_REFERENCE = "#/components/schemas/{model}"
_REFUSALS = {
    400: "The input is bad, or past a limit",
    401: "The API key is missing or wrong",
    403: "A web page, or a strange host name, with no key",
    408: "The body came too slowly",
    413: "The body is too large",
    429: "The queue is full",
    503: "The server is loading or stopping, or its engine has died",
}


def _list(items: Json, **more: Any) -> Json:
    return {"type": "array", "items": items, **more}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": properties}


_TEXT, _INDEX, _ANY_OBJECT = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "object"}
_SPANS = _list({"anyOf": [_INDEX, _list(_INDEX, minItems=2, maxItems=2)]})
_CALL = _object("function", id=_TEXT, function=_object("name", name=_TEXT, arguments={"type": ["string", "object"]}))
_MESSAGE = _object(
    "role",
    role={"enum": ["system", "developer", "user", "assistant", "tool"]},
    content={"anyOf": [_TEXT, _list(_object("type", "text", type={"const": "text"}, text=_TEXT)), {"type": "null"}]},
    reasoning_content=_TEXT,
    tool_calls=_list(_CALL),
    tool_call_id=_TEXT,
)
_FUNCTION = _object("name", name=_TEXT, description=_TEXT, parameters=_ANY_OBJECT, strict={"type": "boolean"})
# The usual shapes of the fields that `chat` reads by hand, for the sake of its messages, each with an example.
_SHAPES: dict[str, tuple[Json, Any]] = {
    "messages": (_list(_MESSAGE, minItems=1), [{"role": "user", "content": "Hello"}]),
    "prompt": ({"anyOf": [_TEXT, _list(_INDEX), _list({"anyOf": [_TEXT, _list(_INDEX)]})]}, "Once upon a time"),
    "tools": (_list(_object("function", type={"const": "function"}, function=_FUNCTION)), []),
    "tool_choice": ({"anyOf": [{"enum": ["none", "auto", "required"]}, _ANY_OBJECT]}, "auto"),
    "cache": (
        _list(_object("after", after=_INDEX, drop=_SPANS, drop_tokens=_SPANS, reposition={"type": "boolean"})),
        [{"after": 0, "drop": [0], "reposition": True}],
    ),
    "cache_policy": (
        {"anyOf": [_object("type", type={"enum": ["rolling_drop", "custom"]}, keep=_INDEX), _TEXT]},
        {"type": "rolling_drop", "keep": 12},
    ),
    "drop_rule": (
        _object("type", type={"enum": ["message_drop", "thinking_drop", "text_drop", "keep_text_drop"]}),
        {"type": "thinking_drop"},
    ),
    "drop_message": (_ANY_OBJECT | {"additionalProperties": _list(_INDEX)}, {"3": [1, 2]}),
    "reposition": (_list(_INDEX), [3]),
}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: Problem


class _App(FastAPI):
    def openapi(self) -> Json:
        spec = super().openapi()
        _, bodies = models_json_schema(
            [(ChatRequest, "validation"), (TextRequest, "validation")], ref_template=_REFERENCE
        )
        for kind in ChatRequest, TextRequest:
            fields = bodies["$defs"][kind.__name__]["properties"]
            fields |= {name: _described(name, field) for name, field in fields.items()}
        spec["components"]["schemas"] |= bodies["$defs"]
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return spec | {"security": [{"key": []}, {}]}


def _described(name: str, field: Json) -> Json:
    if name in _SHAPES:
        field = _SHAPES[name][0] | {"examples": [_SHAPES[name][1]]}
    low, high = RANGES.get(name, (-math.inf, math.inf))
    bounds = {"minimum": low, "maximum": high, "maxItems": limits.ENTRIES.get(name, math.inf)}
    return field | {key: bound for key, bound in bounds.items() if math.isfinite(bound)}


def documented_app() -> FastAPI:
    refusals: dict[Any, Any] = {code: {"description": why, "model": ErrorResponse} for code, why in _REFUSALS.items()}
    return _App(title="akvjax", version=__version__, docs_url=None, redoc_url=None, responses=refusals)


def taking(kind: type[BaseModel]) -> dict[str, Any]:
    """The options of a route that has this body, and may stream."""
    content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=kind.__name__)}}}
    body = {"requestBody": {"required": True, "content": content}}
    return {"openapi_extra": body, "responses": also("text/event-stream")}


def also(media_type: str) -> dict[Any, Any]:
    return {200: {"content": {media_type: {}}}}
