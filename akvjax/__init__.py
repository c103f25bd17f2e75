"""Cache engineering for agents: keep the transcript, and drop and reposition KV entries instead.

Three words are kept apart in every name. A token's *index* is its place in the history and never changes.
Its *position* is its RoPE position, which a repos changes. Its *slot* is where its KV is stored.

Array annotations use these axis names: `token` (the tokens of one pass), `slot`, `layer`, `head` (query heads),
`kv_head`, `dim` (within a head), `pair` (of rotated dimensions), `hidden`, `vocab`, `row` (sampled requests),
`tile` and `slice` (rows of a plan), `expert`, `active` (a token's experts), `input` and `output` (of a product).
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from akvjax.cache.forward import append, replay
    from akvjax.cache.history import History
    from akvjax.cache.kvcache import KVCache, compact, drop, repos
    from akvjax.cache.saving import restore, save
    from akvjax.chat.template import ChatTemplate
    from akvjax.errors import EngineDiedError, InputError
    from akvjax.models.checkpoint import load
    from akvjax.serving.engine import Engine
    from akvjax.serving.generation import Sampling
    from akvjax.serving.server import serve
    from akvjax.serving.service import Service

__version__ = "0.1.0"

__all__ = [
    "ChatTemplate",
    "Engine",
    "EngineDiedError",
    "History",
    "InputError",
    "KVCache",
    "Sampling",
    "Service",
    "append",
    "compact",
    "drop",
    "load",
    "replay",
    "repos",
    "restore",
    "save",
    "serve",
]

# Imported on first use, so that History needs no JAX and the engine no web packages.
_EXPORTS = {
    "cache.forward": ("append", "replay"),
    "cache.history": ("History",),
    "cache.kvcache": ("KVCache", "compact", "drop", "repos"),
    "cache.saving": ("restore", "save"),
    "chat.template": ("ChatTemplate",),
    "errors": ("EngineDiedError", "InputError"),
    "models.checkpoint": ("load",),
    "serving.engine": ("Engine",),
    "serving.generation": ("Sampling",),
    "serving.server": ("serve",),
    "serving.service": ("Service",),
}


def __getattr__(name: str) -> Any:
    if name in ("agent", "bench", "study"):
        return import_module(f"akvjax.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"akvjax.{module}"), name)
    raise AttributeError(f"module 'akvjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
