"""A model's shape: all that the decoder needs to know. `families` reads it from a Hugging Face config."""

from dataclasses import dataclass
from typing import Literal

from akvjax.rope import Rope

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Mixture:
    """The experts of a mixture-of-experts model, and how a token is routed to them."""

    experts: int
    active: int
    intermediate_size: int
    dense_layers: tuple[int, ...] = ()
    """The layers that have a plain MLP instead."""
    sigmoid: bool = False
    """Score experts by a sigmoid rather than a softmax, and add a bias that steers the choice but not the weights."""
    normalised: bool = True
    """Whether the chosen experts' weights are scaled to sum to one."""
    packing: Literal["mxfp4", "fp8"] | None = None
    """The format in which the experts' weights are stored, and stay."""


@dataclass(frozen=True)
class Config:
    """Hashable, so it can be static under `jit`."""

    family: str
    """Hugging Face's `model_type`. It says what the tensors are named."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """For each layer, its sliding window, or None for full attention."""
    rope: Rope
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]
    dtype: str
    """The dtype of the weights that are not packed, and of what is multiplied with any."""
    qk_norm: Literal["each head", "all heads"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    sinks: bool = False
    swiglu: tuple[float, float] | None = None
    """The sigmoid's gain and the limit of gpt-oss's clamped SwiGLU, or None for the plain one."""
    mixture: Mixture | None = None
    tp_size: int = 1
    """The devices over which the model is split."""

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def own_heads(self) -> tuple[int, int]:
        """The query heads and the KV heads of one device. Too few KV heads are each held by several devices."""
        return self.heads // self.tp_size, max(self.kv_heads // self.tp_size, 1)

    @property
    def own_vocab(self) -> int:
        """One device's rows of the vocabulary. The last device's are padded."""
        return -(-self.vocab_size // self.tp_size)

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer not in self.mixture.dense_layers
