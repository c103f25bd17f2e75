"""Shrunken random checkpoints with the names, shapes and dtypes of the published ones. No code is the package's."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from tests import tiny

WINDOW = 24
SMALL = {"vocab_size": tiny.VOCAB, "hidden_size": 128, "num_hidden_layers": 2, "head_dim": 64, "eos_token_id": 1}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "num_experts_per_tok": 3, "max_position_embeddings": 1024}
SMALL |= {"bos_token_id": None, "pad_token_id": None}
FP8 = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "truncate": False}
CONFIGS = {
    "qwen3_moe": SMALL
    | {"model_type": "qwen3_moe", "torch_dtype": "bfloat16", "intermediate_size": 256, "rope_theta": 1e6}
    | {"num_experts": 8, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "gpt_oss": SMALL
    | {"model_type": "gpt_oss", "intermediate_size": 192, "num_local_experts": 8, "swiglu_limit": 1.5}
    | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": YARN}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "minimax_m2": SMALL
    | {"model_type": "minimax_m2", "dtype": "bfloat16", "intermediate_size": 256, "num_local_experts": 8}
    | {"rotary_dim": 32, "quantization_config": FP8},
}


def write(folder, config, shards=3):
    """Write the config and its tensors, which are dealt among the shards with no regard to layers."""
    tensors = Tensors(config)
    homes = {name: f"model-{at % shards:05}-of-{shards:05}.safetensors" for at, name in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == home}, folder / home, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return folder


class Tensors(dict):
    def __init__(self, config):
        self.config, self.random, self.hidden = config, np.random.default_rng(0), config["hidden_size"]
        packed = config.get("quantization_config", ...)
        self.packing = packed is not ... and packed["quant_method"]
        self.add("model.embed_tokens.weight", config["vocab_size"], self.hidden)
        self.add("lm_head.weight", config["vocab_size"], self.hidden, spread=2 * self.hidden**-0.5)
        self.norm("model.norm", self.hidden)
        for index in range(config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            self.norm(f"{layer}.input_layernorm", self.hidden)
            self.norm(f"{layer}.post_attention_layernorm", self.hidden)
            getattr(self, config["model_type"])(layer, index)

    def add(self, name, *shape, spread=1.0, mean=0.0, dtype=jnp.bfloat16):
        self[name] = (mean + spread * self.random.standard_normal(shape, np.float32)).astype(dtype)

    def norm(self, name, size):
        self.add(f"{name}.weight", size, spread=0.2, mean=1)

    def linear(self, name, outputs, inputs, bias=False):
        if self.packing == "fp8":
            self.add(f"{name}.weight", outputs, inputs, spread=40, dtype=jnp.float8_e4m3fn)
            scales = self.random.uniform(0.5, 1.5, (-(-outputs // 128), -(-inputs // 128))) / 40 / inputs**0.5
            self[f"{name}.weight_scale_inv"] = np.float32(scales)
        else:
            self.add(f"{name}.weight", outputs, inputs, spread=inputs**-0.5)
        if bias:
            self.add(f"{name}.bias", outputs, spread=0.2)

    def attention(self, layer, bias=False):
        queries, keys = (self.config[f"num_{n}_heads"] * self.config["head_dim"] for n in ("attention", "key_value"))
        for name, outputs in ("q", queries), ("k", keys), ("v", keys):
            self.linear(f"{layer}.self_attn.{name}_proj", outputs, self.hidden, bias)
        self.linear(f"{layer}.self_attn.o_proj", self.hidden, queries, bias)
        return queries, keys

    def mlp(self, name, inner, gate="gate_proj", up="up_proj", down="down_proj"):
        self.linear(f"{name}.{gate}", inner, self.hidden)
        self.linear(f"{name}.{up}", inner, self.hidden)
        self.linear(f"{name}.{down}", self.hidden, inner)

    def qwen3_moe(self, layer, index):
        self.attention(layer)
        for name in "qk":
            self.norm(f"{layer}.self_attn.{name}_norm", self.config["head_dim"])
        if index in self.config.get("mlp_only_layers", ()):
            return self.mlp(f"{layer}.mlp", self.config["intermediate_size"])
        self.add(f"{layer}.mlp.gate.weight", self.config["num_experts"], self.hidden, spread=0.1)
        for expert in range(self.config["num_experts"]):
            self.mlp(f"{layer}.mlp.experts.{expert}", self.config["moe_intermediate_size"])

    def minimax_m2(self, layer, _):
        for name, size in zip("qk", self.attention(layer), strict=True):
            self.norm(f"{layer}.self_attn.{name}_norm", size)
        block, experts = f"{layer}.block_sparse_moe", self.config["num_local_experts"]
        self.add(f"{block}.gate.weight", experts, self.hidden, spread=0.1, dtype=np.float32)
        self.add(f"{block}.e_score_correction_bias", experts, spread=0.2, mean=8, dtype=np.float32)
        for expert in range(experts):
            self.mlp(f"{block}.experts.{expert}", self.config["intermediate_size"], gate="w1", up="w3", down="w2")

    def gpt_oss(self, layer, _):
        experts, inner = self.config["num_local_experts"], self.config["intermediate_size"]
        self.attention(layer, bias=True)
        self.add(f"{layer}.self_attn.sinks", self.config["num_attention_heads"], spread=2, mean=2)
        self.linear(f"{layer}.mlp.router", experts, self.hidden, bias=True)
        for name, outputs, inputs in ("gate_up", 2 * inner, self.hidden), ("down", self.hidden, inner):
            name, blocks = f"{layer}.mlp.experts.{name}_proj", (experts, outputs, inputs // 32)
            self.add(f"{name}_bias", experts, outputs, spread=0.2)
            if self.packing:
                self[f"{name}_blocks"] = self.random.integers(0, 256, (*blocks, 16), np.uint8)
                self[f"{name}_scales"] = self.random.integers(120, 124, blocks, np.uint8)
            else:
                self.add(name, experts, inputs, outputs, spread=inputs**-0.5)
