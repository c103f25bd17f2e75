"""Where each weight comes from: the tensors of a Hugging Face checkpoint, and which part of each a device takes.

A *layout* is a `Decoder` whose arrays are `Recipe`s. From it a model is sized and checked before it is read.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from akvjax.models.config import Config, Mixture
from akvjax.models.decoder import Decoder, Layer, Norm
from akvjax.models.experts import Experts, Stack
from akvjax.models.formats import FP8_BLOCK, MXFP4_BLOCK
from akvjax.models.mlp import Linear, Mlp

_ALL = slice(None)
_EXPERT_NAMES = {  # the block, and its gate, up and down projections
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "minimax_m2": ("block_sparse_moe", "w1", "w3", "w2"),
}


class Piece(NamedTuple):
    """Part of the stored tensor that has this name and shape."""

    name: str
    shape: tuple[int, ...]
    part: tuple[int | slice, ...] = ()
    transposed: bool = False


@dataclass(frozen=True)
class Recipe:
    """An array that holds these pieces one after another, and then zeros."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def layout(config: Config, rank: int = 0) -> Decoder:
    """The share of device number `rank`."""
    share = _Share(config, rank)
    return Decoder(
        config=config,
        embedding=share.vocabulary("model.embed_tokens"),
        layers=tuple(share.layer(index) for index in range(config.layers)),
        norm=share.norm("model.norm", config.hidden_size),
        head=None if config.tied_embeddings else share.vocabulary("lm_head"),
    )


def _recipe(shape: tuple[int, ...], dtype: Any, pieces: Iterable[Piece]) -> Any:
    return Recipe(shape, jnp.dtype(dtype), tuple(pieces))


def _vector(name: str, size: int, part: slice = _ALL) -> Any:
    return _recipe((len(range(size)[part]),), "float32", [Piece(name, (size,), (part,))])


@dataclass(frozen=True)
class _Share:
    config: Config
    rank: int

    def part(self, count: int, width: int = 1) -> slice:
        """This device's part of `count` things of `width`. If they are fewer than the devices, neighbours share one."""
        first = self.rank * count // self.config.tp_size
        return slice(first * width, (first + max(count // self.config.tp_size, 1)) * width)

    def vocabulary(self, name: str) -> Linear:
        own, hidden = self.config.own_vocab, self.config.hidden_size
        piece = Piece(
            f"{name}.weight", (self.config.vocab_size, hidden), (slice(self.rank * own, (self.rank + 1) * own),)
        )
        return Linear(_recipe((own, hidden), self.config.dtype, [piece]), None)

    def norm(self, name: str, size: int, part: slice = _ALL) -> Norm:
        return Norm(_vector(f"{name}.weight", size, part), self.config.norm_eps)

    def by_output(self, counts: dict[str, int], width: int, bias: bool) -> Linear:
        """Projections of the residual stream, stacked into one product."""
        hidden, dtype = self.config.hidden_size, self.config.dtype
        parts = [(name, count * width, self.part(count, width)) for name, count in counts.items()]
        outputs = sum(part.stop - part.start for *_, part in parts)
        weights = [Piece(f"{name}.weight", (size, hidden), (part,)) for name, size, part in parts]
        biases = [Piece(f"{name}.bias", (size,), (part,)) for name, size, part in parts]
        return Linear(_recipe((outputs, hidden), dtype, weights), _recipe((outputs,), dtype, biases) if bias else None)

    def by_input(self, name: str, inputs: int, bias: bool) -> Linear:
        """A projection to the residual stream. The devices' results are summed, so only the first has the bias."""
        hidden, dtype = self.config.hidden_size, self.config.dtype
        weight = Piece(f"{name}.weight", (hidden, inputs), (_ALL, self.part(inputs)))
        biases = _recipe((hidden,), dtype, [] if self.rank else [Piece(f"{name}.bias", (hidden,))]) if bias else None
        return Linear(_recipe((hidden, inputs // self.config.tp_size), dtype, [weight]), biases)

    def layer(self, index: int) -> Layer:
        config, layer = self.config, f"model.layers.{index}"
        attention, dim = f"{layer}.self_attn", config.head_dim

        def head_norm(name: str, heads: int) -> Norm | None:
            if config.qk_norm == "all heads":
                return self.norm(f"{attention}.{name}", heads * dim, self.part(heads, dim))
            return self.norm(f"{attention}.{name}", dim) if config.qk_norm else None

        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        return Layer(
            config=config,
            window=config.windows[index],
            attention_norm=self.norm(f"{layer}.input_layernorm", config.hidden_size),
            qkv=self.by_output({f"{attention}.{name}_proj": n for name, n in heads.items()}, dim, config.qkv_bias),
            query_norm=head_norm("q_norm", config.heads),
            key_norm=head_norm("k_norm", config.kv_heads),
            sinks=_vector(f"{attention}.sinks", config.heads, self.part(config.heads)) if config.sinks else None,
            output=self.by_input(f"{attention}.o_proj", config.heads * dim, config.output_bias),
            mlp_norm=self.norm(f"{layer}.post_attention_layernorm", config.hidden_size),
            mlp=self.experts(layer) if config.has_experts(index) else self.mlp(f"{layer}.mlp"),
        )

    def mlp(self, name: str) -> Mlp:
        inner, bias = self.config.intermediate_size, self.config.mlp_bias
        gate_up = self.by_output({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, 1, bias)
        return Mlp(self.config, gate_up, self.by_input(f"{name}.down_proj", inner, bias))

    def experts(self, layer: str) -> Experts:
        config, mixture = self.config, self.config.mixture
        assert mixture is not None
        count, hidden, inner = mixture.experts, config.hidden_size, mixture.intermediate_size
        if config.family == "gpt_oss":
            block, router = f"{layer}.mlp", f"{layer}.mlp.router"
            interleaved = slice(0, None, 2), slice(1, None, 2)
            gate_up = self.fused(mixture, f"{block}.experts.gate_up_proj", interleaved, 2 * inner, hidden)
            down = self.fused(mixture, f"{block}.experts.down_proj", (_ALL,), hidden, inner)
        else:
            block, *names = _EXPERT_NAMES[config.family]
            block, router = f"{layer}.{block}", f"{layer}.{block}.gate"
            gate_up = self.separate(mixture, f"{block}.experts", names[:2], inner, hidden)
            down = self.separate(mixture, f"{block}.experts", names[2:], hidden, inner)
        # In float32, as MiniMax stores it: a rounded score can choose another expert.
        weight = _recipe((count, hidden), "float32", [Piece(f"{router}.weight", (count, hidden))])
        bias = _vector(f"{router}.bias", count) if config.mlp_bias else None
        choice_bias = _vector(f"{block}.e_score_correction_bias", count) if mixture.sigmoid else None
        return Experts(config, Linear(weight, bias), choice_bias, gate_up, down)

    def separate(self, mixture: Mixture, block: str, names: list[str], outputs: int, inputs: int) -> Stack:
        """From a tensor for each expert and projection."""
        own, dtype = range(mixture.experts)[self.part(mixture.experts)], self.config.dtype

        def stacked(suffix: str, dtype: str, step: int = 1) -> Any:
            rows, columns = outputs // step, inputs // step
            pieces = (Piece(f"{block}.{expert}.{name}.{suffix}", (rows, columns)) for expert in own for name in names)
            return _recipe((len(own), len(names) * rows, columns), dtype, pieces)

        if mixture.packing:
            scales = stacked("weight_scale_inv", "float32", FP8_BLOCK)
            return Stack(stacked("weight", "float8_e4m3fn"), scales, None, dtype)
        return Stack(stacked("weight", dtype), None, None, dtype)

    def fused(self, mixture: Mixture, name: str, parts: tuple[slice, ...], outputs: int, inputs: int) -> Stack:
        """From gpt-oss's one tensor for all experts. Unless it is packed, its matrices are stored transposed."""
        count, dtype = mixture.experts, self.config.dtype
        own = [(expert, part) for expert in range(count)[self.part(count)] for part in parts]
        shape = len(own) // len(parts), outputs

        def stacked(suffix: str, dtype: str, *stored: int) -> Any:
            pieces = (Piece(name + suffix, (count, outputs, *stored), index) for index in own)
            return _recipe((*shape, math.prod(stored)) if stored else shape, dtype, pieces)

        bias, blocks = stacked("_bias", dtype), inputs // MXFP4_BLOCK
        if mixture.packing:
            codes = stacked("_blocks", "uint8", blocks, MXFP4_BLOCK // 2)
            return Stack(codes, stacked("_scales", "uint8", blocks), bias, dtype)
        pieces = (Piece(name, (count, inputs, outputs), (expert, _ALL, part), True) for expert, part in own)
        return Stack(_recipe((*shape, inputs), dtype, pieces), None, bias, dtype)
