"""Streaming weights to their devices, one array at a time."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from rich import progress
from rich.console import Console

from akvjax.cpu.memory import aligned
from akvjax.models import parallel
from akvjax.models.config import Config
from akvjax.models.decoder import Decoder
from akvjax.models.experts import Stack
from akvjax.models.layout import Piece, Recipe, layout
from akvjax.models.mlp import Linear
from akvjax.models.tensors import Tensors

Pack = Callable[[Any, Any], Any]
"""Gives a part of a model as a back end wants it, on a device. A part is a `Linear`, a `Stack` or another array."""

_WORTH_A_BAR = 1e9  # bytes


def as_it_is(part: Any, device: Any) -> Any:
    return jax.device_put(part, device, may_alias=True)


def bytes_of(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def stream(config: Config, tensors: Tensors, mesh: Mesh | None = None, pack: Pack = as_it_is) -> Decoder:
    """The model split over `mesh`, or whole on the default device. Every tensor is checked before any is read."""
    layouts = [layout(config, rank) for rank in range(config.tp_size)]
    for recipe in jax.tree.leaves(layouts):
        for piece in recipe.pieces:
            tensors.require(piece, recipe.dtype)
    total = bytes_of(layouts)
    with ThreadPoolExecutor(os.cpu_count()) as threads, _bar(total) as bar:
        task = bar.add_task("Loading weights", total=total)

        def read_and_pack(part: Any, device: Any) -> Any:
            placed = pack(made(part, tensors, threads.map), device)
            bar.advance(task, bytes_of(part))
            return placed

        return place(layouts, mesh, read_and_pack)


def place(shares: list[Decoder], mesh: Mesh | None, pack: Pack) -> Decoder:
    """One model from each device's share, packed part by part."""
    devices = [None] if mesh is None else list(mesh.devices.flat)
    trees = [jax.tree.flatten(share, lambda part: isinstance(part, Linear | Stack)) for share in shares]
    parts: list[Any] = list(zip(*(own for own, _ in trees), strict=True))
    # Largest first: a part is held twice while it is packed, and so the peak is hardly above the final size.
    for at in sorted(range(len(parts)), key=lambda at: -bytes_of(parts[at])):
        # Awaited, or arrays would pile up on the host while they wait to be sent.
        placed = jax.block_until_ready(list(map(pack, parts[at], devices)))
        parts[at] = placed[0] if mesh is None else jax.tree.map(partial(parallel.joined, mesh), *placed)
    return jax.tree.unflatten(trees[0][1], parts)


def made(part: Any, tensors: Tensors, each: Callable[..., Any] = map) -> Any:
    """Part of a layout, with NumPy arrays for its recipes. `each` maps over a recipe's pieces."""
    return jax.tree.map(lambda recipe: _array(recipe, tensors, each), part)


def _array(recipe: Recipe, tensors: Tensors, each: Callable[..., Any]) -> np.ndarray:
    flat = aligned(recipe.nbytes).view(recipe.dtype)

    def copy(piece: Piece, start: int) -> None:
        view = tensors.read(piece, recipe.dtype)
        view = view.T if piece.transposed else view
        np.copyto(flat[start : start + view.size].reshape(view.shape), view, casting="unsafe")

    sizes = [math.prod(np.broadcast_to(False, piece.shape)[piece.part].shape) for piece in recipe.pieces]
    list(each(copy, recipe.pieces, np.cumsum([0, *sizes])))
    return flat.reshape(recipe.shape)


def _bar(total: int) -> progress.Progress:
    columns = "{task.description}", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    return progress.Progress(*columns, console=Console(stderr=True), disable=total < _WORTH_A_BAR)
