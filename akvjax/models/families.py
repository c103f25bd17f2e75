"""From a Hugging Face config.json to a `Config`: what each architecture sets, and what is refused."""

from collections.abc import Mapping
from typing import Any, Literal

from akvjax.attention.plan import WIDEST_WINDOW
from akvjax.errors import InputError
from akvjax.models.config import Config, Mixture
from akvjax.models.formats import FP8_BLOCK, MXFP4_BLOCK
from akvjax.rope import Rope

Json = Mapping[str, Any]

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
}
# What transformers assumes where a family's config.json is silent.
_DEFAULTS: dict[str, Json] = {
    "qwen3": {"head_dim": 128},
    "gpt_oss": {"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150_000, "attention_bias": True}
    | {"use_sliding_window": True, "sliding_window": 128},
    "minimax_m2": {"head_dim": 128, "rope_theta": 5e6},
}
_GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read_config(source: Json) -> Config:
    """Read the contents of a config.json, refusing what the decoder would get wrong."""
    _require_plain_attention(source.get("text_config") or source)
    _require_supported(source)
    source = {**_DEFAULTS.get(source["model_type"], {}), **source}
    try:
        heads = source["num_attention_heads"]
        head_dim = source.get("head_dim") or source["hidden_size"] // heads
        rope, max_positions = _rope(source, head_dim)
        # gpt-oss's config names no dtype, and its unpacked weights are bfloat16.
        usual_dtype = "bfloat16" if source.get("quantization_config") else "float32"
        return Config(
            family=source["model_type"],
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
            tied_embeddings=source.get("tie_word_embeddings", False),
            eos_token_ids=eos_token_ids(source),
            dtype=source.get("dtype") or source.get("torch_dtype") or usual_dtype,
            **_options(source),
        )
    except KeyError as error:
        raise InputError(f"The model's config.json has no {error}. Add it, or use the published file.") from None


def eos_token_ids(source: Json) -> tuple[int, ...]:
    """The stop tokens of a config or a generation config."""
    ids = source.get("eos_token_id")
    return (ids,) if isinstance(ids, int) else tuple(ids or ())


def _options(source: Json) -> Json:
    """The fields of `Config` in which the families differ."""
    biases = dict.fromkeys(("qkv_bias", "output_bias"), source.get("attention_bias", False))
    match source["model_type"]:
        case "llama":
            return {**biases, "mlp_bias": source.get("mlp_bias", False)}
        case "qwen2":
            return {"qkv_bias": True}
        case "qwen3":
            return {**biases, "qk_norm": "each head"}
        case "qwen3_moe":
            step, listed = source.get("decoder_sparse_step", 1), source.get("mlp_only_layers") or ()
            dense = tuple(at for at in range(source["num_hidden_layers"]) if at in listed or (at + 1) % step)
            normalised = source.get("norm_topk_prob", False)
            mixture = _mixture(source, source["moe_intermediate_size"], dense_layers=dense, normalised=normalised)
            return {**biases, "qk_norm": "each head", "mixture": mixture}
        case "gpt_oss":
            swiglu = source.get("swiglu_alpha", 1.702), source.get("swiglu_limit", 7.0)
            mixture = _mixture(source, source["intermediate_size"])
            return {**biases, "mlp_bias": True, "sinks": True, "swiglu": swiglu, "mixture": mixture}
        case _:
            return {"qk_norm": "all heads", "mixture": _mixture(source, source["intermediate_size"], sigmoid=True)}


def _mixture(source: Json, inner: int, **routing: Any) -> Mixture:
    experts, active = source.get("num_local_experts") or source["num_experts"], source["num_experts_per_tok"]
    if not 0 < active <= experts:
        raise InputError(f"num_experts_per_tok is {active}, but there are {experts} experts. Use the published config.")
    if packing := _packing(source):
        block = MXFP4_BLOCK if packing == "mxfp4" else FP8_BLOCK
        if inner % block or source["hidden_size"] % block:
            raise InputError(
                f"Experts of {inner} × {source['hidden_size']} do not divide into {packing}'s blocks of {block}. "
                "Use the unquantised checkpoint."
            )
    return Mixture(experts, active, inner, packing=packing, **routing)


def _packing(source: Json) -> Literal["mxfp4", "fp8"] | None:
    if not (quantisation := source.get("quantization_config")):
        return None
    method, gpt_oss = quantisation.get("quant_method"), source["model_type"] == "gpt_oss"
    if gpt_oss and method == "mxfp4":
        return "mxfp4"
    if not gpt_oss and method == "fp8" and quantisation.get("weight_block_size") == [FP8_BLOCK] * 2:
        return "fp8"
    raise InputError(
        f"This model's weights, quantised with {method!r}, are not supported. Use an unquantised checkpoint, "
        f"gpt-oss in MXFP4, or another in FP8 with a weight_block_size of {[FP8_BLOCK] * 2}."
    )


def _require_plain_attention(source: Json) -> None:
    """These come before the architecture's refusal, since no later version can lift them by adding a family."""
    kinds = set(source.get("layer_types") or ())
    linear = "linear_attention" in kinds or 0 in (source.get("attn_type_list") or ())
    if linear or any(name.startswith("linear_") for name in source):
        raise InputError(
            "Linear attention is not supported: it sums all tokens into one state, from which none can be dropped. "
            "Use a model whose layers all keep keys and values."
        )
    if source.get("kv_lora_rank"):
        raise InputError(
            "Multi-head latent attention (MLA) is not supported. Use a model with grouped-query attention."
        )
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise InputError(f"Layers of type {min(others)!r} are not supported. Use full or sliding attention.")


def _require_supported(source: Json) -> None:
    family = source.get("model_type")
    named = source.get("architectures") or [ARCHITECTURES.get(family or "", family)]
    if family not in ARCHITECTURES or ARCHITECTURES[family] not in named:
        supported = ", ".join(ARCHITECTURES.values())
        raise InputError(f"The architecture {named[0]} (model_type {family!r}) is not supported. Use {supported}.")
    expected: dict[str, Any] = {"hidden_act": "silu"}
    if family == "minimax_m2":
        expected |= {"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0}
        expected |= {"use_qk_norm": True, "qk_norm_type": "per_layer", "sliding_window": None}
    for name, value in expected.items():
        if source.get(name, value) != value:
            raise InputError(f"A {name} of {source[name]!r} is not supported. Use a model whose {name} is {value!r}.")
    _packing(source)


def _rope(source: Json, head_dim: int) -> tuple[Rope, int]:
    """The rotary embedding and the number of positions. transformers 4 and 5 spell their fields differently."""
    limit, given = source["max_position_embeddings"], source.get("rope_parameters")
    parameters = {
        "rope_theta": source.get("rope_theta", 10_000),
        "partial_rotary_factor": source.get("partial_rotary_factor")
        or (source.get("rotary_dim") or head_dim) / head_dim,
        "original_max_position_embeddings": limit,
        **(given or {}),
    }
    if scaling := source.get("rope_scaling"):
        parameters |= {**scaling, "rope_type": scaling.get("rope_type", scaling.get("type", "default"))}
    elif not given and source["model_type"] == "gpt_oss":
        parameters |= _GPT_OSS_YARN
    if parameters.get("rope_type", parameters.get("type")) == "yarn":
        original = parameters["original_max_position_embeddings"]
        parameters["factor"] = parameters.get("factor") or limit / original
        # Qwen's instructions for long contexts add YaRN and leave max_position_embeddings alone.
        limit = max(limit, int(original * parameters["factor"]))
    return Rope.from_parameters(parameters, head_dim), limit


def _windows(source: Json) -> tuple[int | None, ...]:
    family, layers = source["model_type"], range(source["num_hidden_layers"])
    sliding = family != "llama" and source.get("use_sliding_window")
    window = source.get("sliding_window", 4096) if sliding else None
    window = window and min(window, WIDEST_WINDOW)
    if kinds := source.get("layer_types"):
        if len(kinds) != len(layers):
            raise InputError(f"layer_types has {len(kinds)} entries for {len(layers)} layers. Give one for each.")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if family == "gpt_oss":
        return tuple(None if layer % 2 else window for layer in layers)
    first = 0 if family == "qwen3_moe" else source.get("max_window_layers", 28)
    return tuple(window if layer >= first else None for layer in layers)
