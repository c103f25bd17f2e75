"""Shrunken models with random weights, against transformers in float32."""

import json

import jax
import numpy as np
import pytest

import akvjax as akv
from tests import tiny
from tests.oracles import history_of, random_steps

pytestmark = pytest.mark.parity

SMALL = {key: tiny.CONFIG[key] for key in ("vocab_size", "intermediate_size", "num_hidden_layers", "head_dim")}
SMALL |= {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SMALL |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
OWN = {
    "qwen2": {"model_type": "qwen2"},
    "qwen2 with a window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3 with yarn": {"model_type": "qwen3", "rope_scaling": SCALED | {"rope_type": "yarn"}},
    "yarn with a factor": {
        "model_type": "qwen3",
        "rope_scaling": SCALED | {"rope_type": "yarn", "attention_factor": 1.4},
    },
    "llama with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama with linear rope": {"model_type": "llama", "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
}


def peer_logits(peer, steps):
    """Step by step on transformers' own cache, which is cut for a drop and rotated for a repos."""
    import torch
    from transformers import DynamicCache
    from transformers.models.llama.modeling_llama import rotate_half

    cache, indices, positions, rows, next_position = DynamicCache(), [], [], [], 0
    for name, argument in steps:
        if name == "append":
            new = list(range(next_position, next_position + len(argument)))
            indices += range(len(rows), len(rows) + len(argument))
            positions, next_position = positions + new, next_position + len(argument)
            distance = torch.tensor(new)[:, None] - torch.tensor(positions)
            masks = {"full_attention": distance >= 0}
            masks["sliding_attention"] = (distance >= 0) & (
                distance < (getattr(peer.config, "sliding_window", 0) or 1e9)
            )
            masks = {kind: mask[None, None] for kind, mask in masks.items()}
            mask = masks["full_attention"] if peer.config.model_type == "llama" else masks
            rows += peer(torch.tensor([argument]), mask, torch.tensor([new]), cache).logits[0]
        elif name == "drop":
            kept = [at for at, index in enumerate(indices) if index not in argument]
            indices, positions = [indices[at] for at in kept], [positions[at] for at in kept]
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        else:
            shift = torch.arange(len(positions)) - torch.tensor(positions)
            angles = (shift[:, None].double() * peer.model.rotary_emb.inv_freq.double()).repeat(1, 2)
            for layer in cache.layers:
                layer.keys = (layer.keys * angles.cos() + rotate_half(layer.keys) * angles.sin()).float()
            positions, next_position = list(range(len(positions))), len(positions)
    return torch.stack(rows).numpy()


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-8b", "qwen3-0.6b", *OWN])
def test_library_and_engine_match_transformers_through_drops_and_repos(tmp_path, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    source = (
        OWN[name] | {"max_position_embeddings": 256}
        if name in OWN
        else json.loads(tiny.shared(f"data/configs/{name}.json"))
    )
    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(json.dumps(source | SMALL)))
    peer = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for parameter in peer.parameters():
        if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide faults
            parameter += 0.2 * torch.randn_like(parameter)
    peer.save_pretrained(tmp_path)
    if name not in OWN:  # the published spelling, rather than the one that transformers writes
        (tmp_path / "config.json").write_text(json.dumps(source | SMALL))
    model, steps = akv.load(tmp_path, "float32"), random_steps(np.random.default_rng(1), 150)
    expected = peer_logits(peer, steps)
    assert expected.std() > 1
    np.testing.assert_allclose(akv.replay(model, history_of(steps))[1], expected, atol=2e-3, rtol=0)
    np.testing.assert_allclose(tiny.stepwise(model, steps)[1], expected, atol=2e-3, rtol=0)
    engine = akv.Engine(model, max_total_tokens=256, max_running_requests=1, chunked_prefill_size=32)
    top = engine.generate(history_of(steps), akv.Sampling(max_tokens=1, top_logprobs=20)).tokens[0].top
    ids, logprobs = np.transpose(top)
    np.testing.assert_allclose(logprobs, jax.nn.log_softmax(expected[-1])[ids.astype(int)], atol=2e-3, rtol=0)
