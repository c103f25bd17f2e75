"""A model's shape, read from its Hugging Face config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from akvjax.errors import InputError
from akvjax.rope import Rope

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Config:
    """All that the decoder needs to know. Hashable, so it can be static under `jit`."""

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
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]
    dtype: str
    """The dtype of the weights."""

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def from_dict(cls, source: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json, refusing what the decoder would get wrong."""
        _require_supported(source)
        try:
            family, heads = source["model_type"], source["num_attention_heads"]
            head_dim = source.get("head_dim") or (128 if family == "qwen3" else source["hidden_size"] // heads)
            rope, max_positions = _rope(source, head_dim)
            bias = family != "qwen2" and source.get("attention_bias", False)
            return cls(
                vocab_size=source["vocab_size"],
                hidden_size=source["hidden_size"],
                intermediate_size=source["intermediate_size"],
                heads=heads,
                kv_heads=source.get("num_key_value_heads") or heads,
                head_dim=head_dim,
                windows=_windows(source),
                rope=rope,
                max_positions=max_positions,
                norm_eps=source.get("rms_norm_eps", 1e-6),
                qk_norm=family == "qwen3",
                qkv_bias=bias or family == "qwen2",
                output_bias=bias,
                mlp_bias=family == "llama" and source.get("mlp_bias", False),
                tied_embeddings=source.get("tie_word_embeddings", False),
                eos_token_ids=eos_token_ids(source),
                dtype=source.get("dtype") or source.get("torch_dtype") or "float32",
            )
        except KeyError as error:
            raise InputError(f"The model's config.json has no {error}. Add it, or use the published file.") from None


def eos_token_ids(source: Mapping[str, Any]) -> tuple[int, ...]:
    """The stop tokens of a config or a generation config."""
    ids = source.get("eos_token_id")
    return (ids,) if isinstance(ids, int) else tuple(ids or ())


def _require_supported(source: Mapping[str, Any]) -> None:
    family = source.get("model_type")
    named = source.get("architectures") or [ARCHITECTURES.get(family or "", family)]
    if family not in ARCHITECTURES or ARCHITECTURES[family] not in named:
        supported = ", ".join(ARCHITECTURES.values())
        raise InputError(f"The architecture {named[0]} (model_type {family!r}) is not supported. Use {supported}.")
    if (activation := source.get("hidden_act", "silu")) != "silu":
        raise InputError(f"The activation {activation!r} is not supported. Use a model whose hidden_act is 'silu'.")
    if quantisation := source.get("quantization_config"):
        method = quantisation.get("quant_method")
        raise InputError(f"Weights quantised with {method!r} are not supported. Use the unquantised checkpoint.")


def _rope(source: Mapping[str, Any], head_dim: int) -> tuple[Rope, int]:
    """The rotary embedding and the number of positions. transformers 4 and 5 spell their fields differently."""
    limit = source["max_position_embeddings"]
    parameters = {
        "rope_theta": source.get("rope_theta", 10_000),
        "partial_rotary_factor": source.get("partial_rotary_factor") or 1.0,
        "original_max_position_embeddings": limit,
        **(source.get("rope_parameters") or {}),
    }
    if scaling := source.get("rope_scaling"):
        parameters |= {**scaling, "rope_type": scaling.get("rope_type", scaling.get("type", "default"))}
    if parameters.get("rope_type", parameters.get("type")) == "yarn":
        original = parameters["original_max_position_embeddings"]
        parameters["factor"] = parameters.get("factor") or limit / original
        # Qwen's instructions for long contexts add YaRN and leave max_position_embeddings alone.
        limit = max(limit, int(original * parameters["factor"]))
    return Rope.from_parameters(parameters, head_dim), limit


def _windows(source: Mapping[str, Any]) -> tuple[int | None, ...]:
    sliding = source["model_type"] != "llama" and source.get("use_sliding_window")
    window = source.get("sliding_window", 4096) if sliding else None
    if kinds := source.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = source.get("max_window_layers", 28)
    return tuple(window if layer >= first else None for layer in range(source["num_hidden_layers"]))
