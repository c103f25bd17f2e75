"""Models from a hub id or a folder of safetensors."""

import json
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
from huggingface_hub.utils import disable_progress_bars
from jaxtyping import DTypeLike

from akvjax.errors import InputError, require_type
from akvjax.models import capacity
from akvjax.models.config import DTYPES, Config
from akvjax.models.decoder import Decoder
from akvjax.models.families import eos_token_ids, read_config
from akvjax.models.loader import stream
from akvjax.models.tensors import Random, Stored, Tensors

Source = str | PathLike[str]
"""A hub id or a folder."""

LOAD_FORMATS = ("auto", "safetensors", "dummy")
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}  # SGLang's
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_CODE = ["*.py", "*.bin", "*.pt", "*.pth", "*.pkl"]  # a pickle is code too


def load(source: Source, dtype: DTypeLike = "auto", *, load_format: str = "auto") -> Decoder:
    """Load a model onto the default device.

    `dtype` is that of the weights, but packed experts stay packed. "auto" takes the checkpoint's on an accelerator, and
    float32 on a CPU, where XLA's 16-bit products are several times slower. `load_format="dummy"` needs a config.json
    alone and makes random weights, the same ones each time.
    """
    config = load_config(source, dtype)
    config = for_xla(config) if dtype == "auto" else config
    capacity.require_room(config, capacity.memory(devices=1))
    return stream(config, open_tensors(source, load_format))


def for_xla(config: Config) -> Config:
    """With the dtype in which XLA's products are fastest."""
    return replace(config, dtype="float32") if jax.default_backend() == "cpu" else config


def open_tensors(source: Source, load_format: str) -> Tensors:
    """The model's tensors, after downloading them if it is on the hub."""
    if load_format not in LOAD_FORMATS:
        raise InputError(f"There is no load format {load_format!r}. Choose {', '.join(LOAD_FORMATS)}.")
    return Random() if load_format == "dummy" else Stored(_paths(source))


def load_config(source: Source, dtype: DTypeLike = "auto") -> Config:
    """The model's config, without fetching its weights. Here "auto" is the checkpoint's dtype."""
    folder = fetch(source, "config.json", "generation_config.json")
    config = read_config(_read_json(folder / "config.json"))
    if (generation := folder / "generation_config.json").exists():
        stops = {*config.eos_token_ids, *eos_token_ids(_read_json(generation))}
        config = replace(config, eos_token_ids=tuple(sorted(stops)))
    name = _DTYPE_ALIASES.get(dtype, dtype) if isinstance(dtype, str) else jnp.dtype(dtype).name
    name = config.dtype if name == "auto" else name
    if name not in DTYPES:
        raise InputError(f"The dtype {name!r} is not supported. Choose {', '.join(DTYPES)}.")
    return replace(config, dtype=name)


def position_limit(folder: Path) -> int | None:
    """As the server has it, or for an architecture that akvjax cannot run, as its config states it."""
    source = _read_json(path) if (path := folder / "config.json").exists() else {}
    try:
        return read_config(source).max_positions
    except InputError:
        return source.get("text_config", source).get("max_position_embeddings")


def fetch(source: Source, *patterns: str, progress: bool = False) -> Path:
    """The model's folder, after downloading the files that match `patterns` if it is on the hub. Code never does."""
    require_type(source, str | PathLike, "Give a hub id or a folder")
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(
                huggingface_hub.snapshot_download(str(source), allow_patterns=[*patterns], ignore_patterns=_CODE)
            )
    except (OSError, ValueError) as error:
        raise InputError(
            f"The model {str(source)!r} is not a folder, and could not be fetched from the Hugging Face hub. Check "
            f"the name and the connection; for a gated model, run `hf auth login`. ({str(error).splitlines()[0]})"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Give the folder of a Hugging Face model.") from error


def _paths(source: Source) -> list[Path]:
    folder = fetch(source, "config.json", _INDEX)
    if not all(path.exists() for path in _shards(folder)):  # the hub would show its bars for cached files too
        folder = fetch(source, "model*.safetensors", _INDEX, progress=True)
    if not (folder / _SINGLE).exists() and not (folder / _INDEX).exists():
        raise InputError(
            f"{source} has no {_SINGLE} or {_INDEX}. Download them again, convert its weights to safetensors, or use "
            "the load format 'dummy' for random ones."
        )
    return _shards(folder)


def _shards(folder: Path) -> list[Path]:
    """The files that should hold the weights."""
    if (folder / _SINGLE).exists() or not (folder / _INDEX).exists():
        return [folder / _SINGLE]
    return [folder / name for name in sorted(set(_read_json(folder / _INDEX).get("weight_map", {}).values()))]
