"""What /openapi.json says beyond the routes' signatures. Routes parse their own bodies, within `limits`."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from akvjax import __version__
from akvjax.chat.messages import Json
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
        spec["components"]["schemas"] |= bodies["$defs"]
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return spec | {"security": [{"key": []}, {}]}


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
