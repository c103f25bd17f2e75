"""Shrunken models with random weights, against transformers in float32."""

import json

import jax
import numpy as np
import pytest

import akvjax as akv
from akvjax.models.formats import planes
from tests import checkpoints, tiny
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
EDITED = random_steps(np.random.default_rng(1), 150)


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
            masks = {kind: torch.where(mask, 0.0, -torch.inf) for kind, mask in masks.items()}
            one_kind = peer.config.model_type in ("llama", "qwen3_moe", "minimax_m2")
            mask = masks["sliding_attention"] if one_kind else masks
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
                turned = layer.keys[..., : angles.shape[1]]
                turned[:] = turned * angles.cos() + rotate_half(turned) * angles.sin()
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
    assert_matches(akv.load(tmp_path, "float32"), peer, [EDITED])


def assert_matches(model, peer, cases):
    engine = akv.Engine(model, max_total_tokens=256, max_running_requests=1, chunked_prefill_size=32)
    for steps in cases:
        expected = peer_logits(peer, steps)
        assert expected.std() > 1
        top = engine.generate(history_of(steps), akv.Sampling(max_tokens=1, top_logprobs=20)).tokens[0].top
        ids, logprobs = np.transpose(top)
        errors = {
            "replay": np.abs(akv.replay(model, history_of(steps))[1] - expected).max(),
            "append": np.abs(tiny.stepwise(model, steps)[1] - expected).max(),
            "engine": np.abs(logprobs - jax.nn.log_softmax(expected[-1])[ids.astype(int)]).max(),
        }
        print(", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
        assert all(error < 2e-3 for error in errors.values()), errors


def load_peer(folder):
    """transformers reads the files itself, and widens packed weights by its own code."""
    import torch
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    if packed := json.loads((folder / "config.json").read_text()).get("quantization_config"):
        kind = Mxfp4Config if packed["quant_method"] == "mxfp4" else FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    peer, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return peer.float().eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "published", "changes"),
    [
        ("qwen3_moe", "qwen3-30b-a3b", {}),
        ("gpt_oss", "gpt-oss-120b", {}),
        ("minimax_m2", "minimax-m2.7", {}),
        ("gpt_oss", None, {}),
        ("gpt_oss", None, {"quantization_config": ..., "layer_types": ..., "rope_scaling": ..., "swiglu_limit": ...}),
        ("minimax_m2", None, {"quantization_config": ...}),
        ("qwen3_moe", None, {"quantization_config": checkpoints.FP8, "norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", None, {"use_sliding_window": True, "sliding_window": checkpoints.WINDOW}),
    ],
)
def test_mixtures_of_experts_match_transformers_from_files_in_the_published_layout(
    tmp_path, family, published, changes
):
    config = checkpoints.CONFIGS[family] | changes
    if published:  # only its sizes are shrunk
        sizes = {key: value for key, value in config.items() if key.endswith(("size", "heads", "layers", "experts"))}
        config = json.loads(tiny.shared(f"data/configs/{published}.json")) | sizes | {"pad_token_id": None}
        config |= {key: config[key][:2] for key in ("layer_types", "attn_type_list") if key in config}
    checkpoints.write(tmp_path, config)
    window = config.get("sliding_window") or checkpoints.WINDOW
    ids = tiny.fresh(0, window + 30)
    edges = [[("append", ids[:length])] for length in (window - 1, window, window + 1)]
    # The gap puts the first ten tokens out of the window, and the repos brings them back in.
    gap = [("append", ids[:-8]), ("drop", range(10, window + 20)), ("append", ids[-8:-4])]
    cases = [EDITED, *edges, gap, [*gap, ("repos", None), ("append", ids[-4:])]]
    assert_matches(akv.load(tmp_path, "float32"), load_peer(tmp_path), cases)


@pytest.mark.parametrize("family", ["gpt_oss", "minimax_m2"])
def test_packed_weights_equal_transformers_own_dequantisation(tmp_path, family):
    checkpoints.write(tmp_path, checkpoints.CONFIGS[family])
    layer, theirs = akv.load(tmp_path, "float32").layers[1], load_peer(tmp_path).model.layers[1]
    gate_up, down = theirs.mlp.experts.gate_up_proj.numpy(), theirs.mlp.experts.down_proj.numpy()
    if family == "gpt_oss":
        gate_up, down = np.concatenate([gate_up[..., ::2], gate_up[..., 1::2]], 2).mT, down.mT
    for stack, expected in (layer.mlp.gate_up, gate_up), (layer.mlp.down, down):
        assert stack.weight.dtype.itemsize == 1
        widened = np.stack(jax.vmap(planes)(stack.weight, stack.scales), axis=-1)
        np.testing.assert_array_equal(widened.reshape(expected.shape), expected)
    np.testing.assert_array_equal(layer.output.weight, theirs.self_attn.o_proj.weight)
