import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import akvjax as akv
from akvjax.models.checkpoint import load_config
from akvjax.models.config import Config
from akvjax.models.decoder import Decoder
from tests import tiny


def write_weights(folder, shards=1):
    tensors, random = {}, np.random.default_rng(0)
    model = Decoder.build(
        load_config(folder), lambda name, shape: tensors.setdefault(name, random.random(shape, np.float32))
    )
    homes = {
        name: f"model-{at % shards}.safetensors" if shards > 1 else "model.safetensors"
        for at, name in enumerate(tensors)
    }
    for home in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == home}, folder / home)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return model


@pytest.mark.parametrize("shards", [1, 3])
def test_a_folder_of_safetensors_loads(tmp_path, shards):
    saved, loaded = write_weights(tiny.write_config(tmp_path), shards), akv.load(tmp_path)
    np.testing.assert_array_equal(loaded.layers[1].qkv.weight, saved.layers[1].qkv.weight)
    np.testing.assert_array_equal(loaded.head.weight, saved.head.weight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}, "DeepseekV3ForCausalLM.*Use Llama"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'.*yarn"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 81}, r"shape \(80, 48\), not \(81, 48\)"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(tmp_path, changes, message):
    write_weights(tiny.write_config(tmp_path))
    with pytest.raises(akv.InputError, match=message):
        akv.load(tiny.write_config(tmp_path, **changes))


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(akv.InputError, match="absent' is not a folder"):
        akv.load(tmp_path / "absent")
    with pytest.raises(akv.InputError, match=r"config\.json"):
        akv.load(tmp_path)
    with pytest.raises(akv.InputError, match=r"no model\.safetensors.*dummy"):
        akv.load(tiny.write_config(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(akv.InputError, match="Download it again"):
        akv.load(tmp_path)


@pytest.mark.parametrize("name", ["gpt-oss-20b", "minimax-m2.7", "qwen3-30b-a3b"])
def test_published_models_of_other_architectures_are_refused(name):
    source = json.loads(tiny.shared(f"data/configs/{name}.json"))
    with pytest.raises(akv.InputError, match=source["architectures"][0]):
        Config.from_dict(source)
