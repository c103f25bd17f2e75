"""What the attention back end is timed beside. Under `--tiny`, those that need a GPU have stand-ins on a CPU."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from akvjax.attention.plan import PAGE
from akvjax.cache.timeline import Timeline
from benchmarks.attention import Bench
from benchmarks.cases import K, Layer, Requests, pages_for
from benchmarks.harness import Skip
from benchmarks.report import Figures
from benchmarks.timing import in_turn, normal, seconds


def copy(bench: Bench) -> Figures:
    """Bytes read and written by a large elementwise pass."""
    source = normal(K if bench.tiny else K**2 // 2, K)
    return {"TB/s": 2 * source.nbytes / seconds(partial(jax.jit(jnp.negative), source)) / 1e12}


def cudnn(layer: Layer, requests: Requests, bench: Bench) -> Figures:
    """Requests of one length, in a contiguous float16 cache that already holds the new keys and values."""
    implementation, dtype = ("cudnn", "float16") if _on_gpu(bench, "cuDNN") else ("xla", "float32")
    (history, queries), (layers, cache_count) = requests[0], bench.layers(requests)
    # jax's causal mask starts at the top left, so queries that follow a cache are left to see all of it.
    attend = partial(jax.nn.dot_product_attention, is_causal=queries == len(history), implementation=implementation)
    draw = partial(normal, len(requests), dtype=dtype)
    caches = [[draw(len(history), layer.kv_heads, layer.dim) for _ in "kv"] for _ in range(cache_count)]

    def timed(fold: int) -> float:
        inputs = [draw(queries * fold, layer.heads // fold, layer.dim) for _ in range(layers)]
        return _layer_seconds(attend, inputs, caches)

    # Without a mask, the heads that share a KV head can also be passed as more queries.
    folds = {"grouped": 1} | ({} if queries == len(history) else {"heads as queries": layer.heads // layer.kv_heads})
    return _fastest({name: partial(timed, fold) for name, fold in folds.items()})


def pallas(layer: Layer, requests: Requests, bench: Bench) -> Figures:
    """jax's own paged decode, on requests of one length, in shuffled pages that already hold the new entries."""
    interpret = not _on_gpu(bench, "jax's paged_attention")
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention
    except ImportError as error:
        raise Skip(f"jax {jax.__version__} has no paged_attention for GPUs") from error
    (layers, cache_count), pages = bench.layers(requests), pages_for(requests)
    table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(len(requests), -1)
    lengths = np.array([len(history) for history, _ in requests], np.int32)
    draw, plan = partial(normal, dtype="float16"), jax.device_put((table, lengths))
    caches = [[*(draw(layer.kv_heads, pages, PAGE, layer.dim) for _ in "kv"), *plan] for _ in range(cache_count)]
    inputs = [draw(len(requests), layer.heads, layer.dim) for _ in range(layers)]
    # With its default of 16 splits, one request makes a single block for each multiprocessor.
    calls = {n: partial(paged_attention, k_splits=n, interpret=interpret) for n in ((2,) if bench.tiny else (16, 64))}
    return _fastest({f"{n} splits": partial(_layer_seconds, call, inputs, caches) for n, call in calls.items()})


def start_torch(tiny: bool) -> tuple[str, Figures]:
    """Gives torch's device. jax is not started in this process, so the two never compete for memory."""
    try:
        import torch
    except ImportError as error:
        raise Skip("flex_attention needs torch") from error
    if torch.cuda.is_available():
        return "cuda", {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    if not tiny:
        raise Skip("flex_attention needs a GPU, and torch finds none")
    return "cpu", {"device": "cpu", "torch": str(torch.__version__)}


def flex(layer: Layer, requests: Requests, device: str) -> Figures:
    """One request's mask with no shifts, in float16. Building the block mask is not timed."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    ((history, length),) = requests
    dropped_at = torch.tensor(Timeline(history).dropped_at(length), dtype=torch.int32, device=device)
    compiled = partial(torch.compile, dynamic=False, disable=device == "cpu")
    mask = compiled(create_block_mask)(
        lambda _, __, query, key: (key <= query) & (query < dropped_at[key]), None, None, length, length, device
    )
    heads = layer.heads, layer.kv_heads, layer.kv_heads
    inputs = [torch.randn(1, count, length, layer.dim, dtype=torch.float16, device=device) for count in heads]
    attend = partial(compiled(flex_attention), *inputs, block_mask=mask, enable_gqa=True)

    def timed(options: dict[str, int] | None) -> float:
        return seconds(partial(attend, kernel_options=options), wait=lambda output: output[0, 0, 0, 0].item())

    larger = {"BLOCK_M": 128, "BLOCK_N": 128, "num_stages": 2, "num_warps": 8}  # from its autotuner's list
    return _fastest({"default blocks": partial(timed, None), "larger blocks": partial(timed, larger)})


def _on_gpu(bench: Bench, peer: str) -> bool:
    """False if a stand-in is to run."""
    platform = jax.default_backend()
    if platform != "gpu" and not (bench.tiny and platform == "cpu"):
        raise Skip(f"{peer} needs a GPU")
    return platform == "gpu"


def _layer_seconds(attend: Callable[..., Any], inputs: list, caches: list) -> float:
    step = jax.jit(lambda inputs, caches: in_turn(lambda x, cache: (attend(x, *cache), cache), inputs, caches)[0])
    return seconds(partial(step, inputs, caches)) / len(inputs)


def _fastest(settings: dict[str, Callable[[], float]]) -> Figures:
    """A peer is held to the best of its settings. One that this card cannot run is noted, and costs no other."""
    times, errors = {}, {}
    for name, timed in settings.items():
        try:
            times[name] = timed()
        except Exception as error:
            errors[name] = error
    if not times:
        raise next(iter(errors.values()))
    best = min(times, key=times.get)
    if errors:
        settings[best]()  # raises if one of them has left the device unusable, which must not be the next row's failure
    return {"us": times[best] * 1e6, "with": best} | {name: repr(error)[:200] for name, error in errors.items()}
