"""A model or a saved cache may come from anyone, so nothing in its folder is run or unpickled."""

import json
import pickle
import shutil
import zlib
from pathlib import Path
from unittest.mock import Mock

import pytest

import akvjax as akv
from akvjax.cache.saving.folder import MANIFEST
from tests import checkpoints, tiny
from tests.cache import formulas
from tests.cache.test_saving import rewrite
from tests.models.hub import serve_as_hub

MESSAGES = [{"role": "user", "content": "the fox"}]


def engine_of(source):
    return akv.Engine(source, attention_backend="reference", max_total_tokens=64, chunked_prefill_size=16)


@pytest.fixture
def marker(tmp_path):
    """The file that is written if untrusted code runs."""
    return tmp_path / "marker"


@pytest.fixture
def payload(marker):
    """A pickle that writes the marker."""

    class Payload:
        def __reduce__(self):
            return Path.touch, (marker,)

    pickle.loads(data := pickle.dumps(Payload()))
    marker.unlink()  # which raises unless the pickle works
    return data


@pytest.fixture
def with_code(tmp_path, marker):
    """A whole model, whose configs name classes in a file that writes the marker."""
    (folder := tmp_path / "model").mkdir()
    tiny.write_tokenizer(checkpoints.write(folder, checkpoints.CONFIGS["qwen3_moe"]))
    (folder / "tokenizer_custom.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    custom = "tokenizer_custom.Custom"
    auto_map = {"AutoConfig": custom, "AutoModelForCausalLM": custom, "AutoTokenizer": [custom, custom]}
    for name in "config.json", "tokenizer_config.json":
        update(folder / name, auto_map=auto_map, trust_remote_code=True)
    return folder


def update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_models_own_code_is_not_run(with_code, marker, monkeypatch):
    monkeypatch.setattr("akvjax.serving.engine.Runner", Mock())  # loading ends where compiling begins
    assert akv.load(with_code).config.family == engine_of(with_code).config.family == "qwen3_moe"
    assert len(akv.ChatTemplate(with_code).history(MESSAGES))
    assert not marker.exists()


def test_a_model_that_needs_its_own_code_is_refused_without_asking(with_code, marker, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    update(with_code / "config.json", model_type="custom")
    update(with_code / "tokenizer_config.json", tokenizer_class="Custom")
    for load in akv.load, engine_of, akv.ChatTemplate:
        with pytest.raises(akv.InputError, match=r"'custom'\) is not supported|custom code"):
            load(with_code)
    assert not marker.exists()


@pytest.mark.parametrize("load", [akv.load, engine_of])
def test_pickled_weights_are_refused_unread(tmp_path, payload, marker, load):
    (tiny.write_config(tmp_path) / "pytorch_model.bin").write_bytes(payload)
    with pytest.raises(akv.InputError, match=r"no model\.safetensors.*convert its weights to safetensors"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": "pytorch_model.bin"}}))
    with pytest.raises(akv.InputError, match=r"pytorch_model\.bin is truncated or damaged"):
        load(tmp_path)
    assert not marker.exists()


def test_no_code_or_pickle_is_downloaded(with_code, tmp_path, payload, monkeypatch):
    for name in "pytorch_model.bin", "model.pt", "tokenizer.bin", "tokenizer.pt", "chat_template.py", "modeling.py":
        (with_code / name).write_bytes(payload)
    serve_as_hub(monkeypatch, with_code, cache := tmp_path / "cache")
    akv.load("someone/model")
    akv.ChatTemplate("someone/model")
    assert {path.suffix for path in cache.iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    "escape",
    [
        "{{ cycler.__init__.__globals__.os.mkdir(MARKER) }}",
        "{{ raise_exception.__globals__['__builtins__'].open(MARKER, 'w') }}",
        "{{ (lipsum | attr('__globals__')).os.mkdir(MARKER) }}",
        "{% for m in messages %}{{ m.get.__self__.__class__.__base__.__subclasses__() }}{% endfor %}",
        "{{ '{0.__globals__[os].name}'.format(lipsum) }}",
        "{{ messages.append(0) }}",
    ],
)
def test_a_chat_template_stays_in_its_sandbox(tmp_path, marker, escape):
    """It is tried only for a request, so that the template passes its trials at load."""
    source = "{% if escaping %}" + escape.replace("MARKER", repr(str(marker))) + "{% endif %}" + tiny.CHATML
    template = akv.ChatTemplate(tiny.write_tokenizer(tmp_path, source))
    with pytest.raises(akv.InputError, match="unsafe"):
        template.history(MESSAGES, escaping=True)
    assert not marker.exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # orbax's other reads outlive a failure
def test_restoring_a_cache_unpickles_nothing(tmp_path, payload, marker):
    """Each file in turn is a pickle, with checksums to match, so that it gets as far as orbax."""
    model, manifest = formulas.load(tmp_path), json.loads((formulas.SAVED / MANIFEST).read_text())
    for number, name in enumerate(manifest["files"]):
        saved = shutil.copytree(formulas.SAVED, tmp_path / str(number))
        (saved / manifest["arrays"] / name).write_bytes(payload)
        rewrite(saved, lambda own, name=name: own["files"].update({name: [len(payload), zlib.crc32(payload)]}))
        with pytest.raises(Exception) as refusal:  # orbax raises the bare class
            akv.restore(saved, model)
        assert "does not match its checksum" not in str(refusal.value) and not marker.exists()
