"""The dimensions of published models, as config.json files for `load_format="dummy"`."""

import json
import tempfile
from pathlib import Path
from typing import Any


def _shape(family: str, layers: int, hidden: int, inner: int, heads: tuple[int, int, int], vocab: int) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocab}
    sizes |= zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    return sizes | {"model_type": family, "dtype": "bfloat16", "max_position_embeddings": 131_072, "rope_theta": 1e6}


def _gpt_oss(layers: int, experts: int) -> dict:
    experts = {"num_local_experts": experts, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}}
    return _shape("gpt_oss", layers, 2880, 2880, (64, 8, 64), 201_088) | experts


CARD_BYTES = 85_018_000_000
"""What JAX finds on an H100 of 80 GB."""
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
PRESETS = {
    "qwen3-8b": _shape("qwen3", 36, 4096, 12_288, (32, 8, 128), 151_936),
    "qwen3-30b-a3b": _shape("qwen3_moe", 48, 2048, 6144, (32, 4, 128), 151_936)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "minimax-m2.7": _shape("minimax_m2", 62, 3072, 1536, (48, 8, 128), 200_064)
    | {"num_local_experts": 256, "num_experts_per_tok": 8, "rotary_dim": 64, "quantization_config": FP8},
}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 4096,
}
"""Changes that shrink any preset to a toy that the kernels still take."""


def folder(name: str, **changes: Any) -> Path:
    """A new temporary folder that holds the preset's config.json, with these fields changed."""
    path = Path(tempfile.mkdtemp(prefix="akvjax-"))
    (path / "config.json").write_text(json.dumps(PRESETS[name] | changes))
    return path
