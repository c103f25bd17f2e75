"""A back end's attention and products against the reference, on small cases that take a moment at start-up."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import DTypeLike

from akvjax.attention.backends import backend, check_attention, require_close
from akvjax.attention.plan import PAGE
from akvjax.models.config import Config
from akvjax.models.experts import Experts
from akvjax.models.layout import layout
from akvjax.models.loader import Pack, made
from akvjax.models.mlp import Linear
from akvjax.models.tensors import Random

_PREFILL = 384
_call = jax.jit(lambda part, *inputs: part(*inputs))


def check_backend(name: str, config: Config, pool_dtype: DTypeLike) -> None:
    heads, kv_heads = config.own_heads
    # On an accelerator, enough keys for every thread block to go round its ring of stages.
    context = 256 if name == "cpu" else 2**14 // kv_heads * PAGE
    for window in set(config.windows):
        layer = heads, kv_heads, config.head_dim, pool_dtype, config.rope, window, config.sinks
        check_attention(backend(name), *layer, context)


def check_product(config: Config, pack: Pack) -> None:
    random = np.random.default_rng(0)
    weight, x = jnp.asarray(random.standard_normal((100, 128)), config.dtype), random.standard_normal((11, 128), "f4")
    tolerance = 1e-4 if config.dtype == "float32" else 1e-2  # 16-bit weights may be multiplied as pairs of integers
    require_close(_call(pack(Linear(weight, None), None), x), x @ np.float32(weight).T, tolerance, "product")


def check_experts(config: Config, pack: Pack) -> None:
    """Four experts of the model's own size, in a decode and in a prefill."""
    if config.mixture is None:
        return
    mixture = replace(config.mixture, experts=4, active=2, dense_layers=())
    experts: Experts = made(
        layout(replace(config, mixture=mixture, windows=(None,), tp_size=1)).layers[0].mlp, Random()
    )
    packed = experts.replace(gate_up=pack(experts.gate_up, None), down=pack(experts.down, None))
    x, real = np.random.default_rng(0).standard_normal((_PREFILL, config.hidden_size), "f4"), np.arange(_PREFILL) != 5
    expected = _call(experts, x, real)
    for tokens in 1, _PREFILL:
        # Either side may round its operands to bfloat16; a fault is off by about 1.
        require_close(_call(packed, x[:tokens], real[:tokens]), expected[:tokens], 0.1, "product with experts")
