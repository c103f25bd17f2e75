"""Models from a hub id or a folder of safetensors."""

import json
import zlib
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
from huggingface_hub.utils import disable_progress_bars
from jaxtyping import Array, DTypeLike
from safetensors import SafetensorError, safe_open

from akvjax.errors import InputError, require_type
from akvjax.models.config import DTYPES, Config, eos_token_ids
from akvjax.models.decoder import Decoder, Read

Source = str | PathLike[str]
"""A hub id or a folder."""

LOAD_FORMATS = ("auto", "safetensors", "dummy")
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}  # SGLang's


def load(source: Source, dtype: DTypeLike = "auto", *, load_format: str = "auto") -> Decoder:
    """Load a model onto the default device.

    `dtype` is that of the weights. "auto" takes the checkpoint's on an accelerator, and float32 on a CPU, where XLA's
    16-bit products are several times slower. `load_format="dummy"` needs a config.json alone and makes random
    weights, the same ones each time.
    """
    config = load_config(source, dtype)
    if dtype == "auto" and jax.default_backend() == "cpu":
        config = replace(config, dtype="float32")
    if load_format not in LOAD_FORMATS:
        raise InputError(f"There is no load format {load_format!r}. Choose {', '.join(LOAD_FORMATS)}.")
    read = _random_weights if load_format == "dummy" else _stored_weights(source)
    return Decoder.build(config, lambda name, shape: read(name, shape).astype(config.dtype))


def load_config(source: Source, dtype: DTypeLike = "auto") -> Config:
    """The model's config, without fetching its weights. Here "auto" is the checkpoint's dtype."""
    folder = fetch(source, "config.json", "generation_config.json")
    config = Config.from_dict(_read_json(folder / "config.json"))
    if (generation := folder / "generation_config.json").exists():
        stops = {*config.eos_token_ids, *eos_token_ids(_read_json(generation))}
        config = replace(config, eos_token_ids=tuple(sorted(stops)))
    name = _DTYPE_ALIASES.get(dtype, dtype) if isinstance(dtype, str) else jnp.dtype(dtype).name
    name = config.dtype if name == "auto" else name
    if name not in DTYPES:
        raise InputError(f"The dtype {name!r} is not supported. Choose {', '.join(DTYPES)}.")
    return replace(config, dtype=name)


def fetch(source: Source, *patterns: str, progress: bool = False) -> Path:
    """The model's folder, after downloading the files that match `patterns` if it is on the hub."""
    require_type(source, str | PathLike, "Give a hub id or a folder")
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(str(source), allow_patterns=list(patterns)))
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


def _stored_weights(source: Source) -> Read:
    folder = fetch(source, "model*.safetensors", "model.safetensors.index.json", progress=True)
    paths = sorted(folder.glob("model.safetensors"))
    if not paths and (index := folder / "model.safetensors.index.json").exists():
        paths = [folder / name for name in sorted(set(_read_json(index)["weight_map"].values()))]
    if not paths:
        raise InputError(
            f"{source} has no model.safetensors or model.safetensors.index.json. Convert its weights to safetensors, "
            "or use the load format 'dummy' for random ones."
        )
    homes: dict[str, Path] = {}
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                homes |= dict.fromkeys(file.keys(), path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {error}. Download it again.") from error

    def read(name: str, shape: tuple[int, ...]) -> Array:
        if name not in homes:
            raise InputError(f"The weights of {source} lack {name}. Check that config.json belongs with them.")
        with safe_open(homes[name], "numpy") as file:  # opened each time, so that its mapped pages are let go
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise InputError(f"{name} has shape {tensor.shape}, not {shape}. Check that config.json belongs with it.")
        return jax.device_put(tensor)

    return read


def _random_weights(name: str, shape: tuple[int, ...]) -> Array:
    # Products keep unit variance and no norm is the identity, so a test on these weights notices any fault.
    noise = jax.random.uniform(jax.random.key(zlib.crc32(name.encode())), shape, jnp.float32, -1, 1)
    if len(shape) == 2:
        return noise * (3 / shape[1]) ** 0.5
    return noise / 4 + name.endswith("norm.weight")
