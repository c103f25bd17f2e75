import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import akvjax as akv
from akvjax.models import loader
from akvjax.models.loader import bytes_of
from tests import checkpoints, tiny
from tests.models.hub import serve_as_hub

QWEN = checkpoints.CONFIGS["qwen3_moe"]


def test_one_file_and_several_shards_load_alike(tmp_path):
    sharded, tensors = akv.load(checkpoints.write(tmp_path, QWEN)), {}
    for path in tmp_path.glob("model*.safetensors"):
        tensors |= load_file(path)
        path.unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, akv.load(tmp_path), sharded)
    np.testing.assert_array_equal(sharded.head.weight, tensors["lm_head.weight"])
    up = tensors["model.layers.1.mlp.experts.5.up_proj.weight"]
    np.testing.assert_array_equal(sharded.layers[1].mlp.gate_up.weight[5, len(up) :], up)


@pytest.mark.parametrize(("family", "dtype"), [("gpt_oss", "uint8"), ("minimax_m2", "float8_e4m3fn")])
def test_packed_experts_stay_packed(tmp_path, family, dtype):
    model = akv.load(checkpoints.write(tmp_path, checkpoints.CONFIGS[family]), "float32")
    assert {stack.weight.dtype.name for layer in model.layers for stack in (layer.mlp.gate_up, layer.mlp.down)} == {
        dtype
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma3", "architectures": ["Gemma3ForCausalLM"]}, "Gemma3ForCausalLM.*Use Llama"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "latent attention \\(MLA\\)"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 16}, "Linear attention"),
        ({"model_type": "qwen3_5", "text_config": {"layer_types": ["linear_attention"]}}, "Linear attention"),
        ({"model_type": "minimax_m2", "attn_type_list": [0, 1]}, "Linear attention"),
        ({"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'.*yarn"),
        ({"rope_scaling": {"type": "longrope", "factor": 2.0}}, "'longrope'"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        ({"quantization_config": checkpoints.FP8, "moe_intermediate_size": 96}, "blocks of 128"),
        ({"quantization_config": checkpoints.FP8}, "stored as BF16, which cannot be read as float8"),
        ({"model_type": "minimax_m2", "shared_intermediate_size": 64}, "shared_intermediate_size"),
        ({"layer_types": ["full_attention"] * 3}, "3 entries for 2 layers"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"num_experts_per_tok": 9}, "there are 8 experts"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"moe_intermediate_size": 81}, r"shape \(128, 128\), not \(81, 128\)"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(tmp_path, changes, message):
    (checkpoints.write(tmp_path, QWEN) / "config.json").write_text(json.dumps(QWEN | changes))
    with pytest.raises(akv.InputError, match=message):
        akv.load(tmp_path)


def test_fp8_weights_without_their_scales_are_refused(tmp_path, monkeypatch):
    name, tensors = "model.layers.1.self_attn.o_proj.weight_scale_inv", checkpoints.Tensors
    monkeypatch.setattr(checkpoints, "Tensors", lambda config: {n: t for n, t in tensors(config).items() if n != name})
    with pytest.raises(akv.InputError, match=f"lack {name}"):
        akv.load(checkpoints.write(tmp_path, checkpoints.CONFIGS["minimax_m2"]))


def test_missing_files_are_named(tmp_path):
    with pytest.raises(akv.InputError, match="absent' is not a folder"):
        akv.load(tmp_path / "absent")
    with pytest.raises(akv.InputError, match=r"config\.json"):
        akv.load(tmp_path)
    with pytest.raises(akv.InputError, match=r"no model\.safetensors.*dummy"):
        akv.load(tiny.write_config(tmp_path))


@pytest.mark.parametrize("kept", [None, 0, 5, 100, -1])
def test_a_missing_or_truncated_shard_is_named_before_any_weight_is_read(tmp_path, monkeypatch, kept):
    shard = checkpoints.write(tmp_path, QWEN) / "model-00002-of-00003.safetensors"
    shard.unlink() if kept is None else shard.write_bytes(shard.read_bytes()[:kept])
    monkeypatch.setattr(loader, "made", None)
    with pytest.raises(akv.InputError, match=f"{shard.name} is {'missing' if kept is None else 'truncated'}"):
        akv.load(tmp_path)


def test_a_large_model_shows_its_progress(folder, monkeypatch, capsys):
    akv.load(folder, load_format="dummy")
    assert not capsys.readouterr().err
    monkeypatch.setattr(loader, "_WORTH_A_BAR", 0)
    size = bytes_of(akv.load(folder, load_format="dummy")) / 1e3
    assert f"{size:.1f}/{size:.1f} kB" in capsys.readouterr().err


def test_only_a_download_of_missing_weights_shows_its_progress(tmp_path, monkeypatch):
    (repository := tmp_path / "repository").mkdir()
    shown = serve_as_hub(monkeypatch, checkpoints.write(repository, QWEN), cache := tmp_path / "cache")
    akv.load("someone/model")
    akv.load("someone/model")
    assert sum(shown) == 1
    (cache / "model-00002-of-00003.safetensors").unlink()
    akv.load("someone/model")
    assert sum(shown) == 2


PEAK = """
import re, sys, akvjax as akv
from akvjax.serving import engine
engine.Runner = lambda *_: None  # loading ends where compiling begins
{}
print(1024 * int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_a_checkpoint_of_four_gigabytes_loads_in_little_more(tmp_path, monkeypatch):
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 16_384, "layer_types": ...}
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    try:
        paths = list(checkpoints.write(tmp_path, checkpoints.CONFIGS["gpt_oss"] | sizes).iterdir())
        size = sum(path.stat().st_size for path in paths)
        for load in (
            "akv.load(sys.argv[1], 'bfloat16')",
            "akv.Engine(sys.argv[1])",
            "akv.Engine(sys.argv[1], tp_size=4)",
        ):
            peak = int(subprocess.check_output([sys.executable, "-c", PEAK.format(load), tmp_path]))
            print(f"{load}: a peak of {peak / 1e9:.2f} GB for {size / 1e9:.2f} GB")
            assert 4e9 < size < peak < 1.3 * size
    finally:
        for path in tmp_path.iterdir():
            path.unlink()
