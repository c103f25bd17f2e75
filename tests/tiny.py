"""A tiny model and tokenizer, so that most tests need no download."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import akvjax as akv

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = Path(__file__).parents[2] / "shared"
VOCAB = 300
CONFIG = {
    "model_type": "qwen2",
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "eos_token_id": 1,
}
TEXT = "system user assistant tool the quick brown fox jumps over lazy dogs while rain keeps falling >\n<"
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def shared(path):
    """A file of the reference material that can be put beside the checkout. Without it the test is skipped."""
    if not (SHARED / path).exists():
        pytest.skip(f"../shared/{path} is absent")
    return (SHARED / path).read_text()


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def write_tokenizer(folder, template=CHATML, added=(), special=(), texts=(TEXT,), vocab=VOCAB, bos="", alphabet=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<|im_start|>", "<|im_end|>", *special], alphabet or pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "chat_template": template, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": bos}))
    return folder


def lend(engine):
    """For a fixture: the engine with an empty cache, which the test must leave with no page pinned or lost."""
    engine.flush()
    yield engine
    engine.check()
    assert engine.pinned_tokens == 0


def stepwise(model, steps, capacity=256):
    """Apply steps one by one. Gives the cache and every token's logits."""
    cache, rows = akv.KVCache.empty(model.config, capacity), []
    for name, argument in steps:
        if name == "append":
            for token in argument:  # one at a time, so that one compilation serves all
                cache, logits = akv.append(model, cache, [token])
                rows.append(logits)
        else:
            cache = akv.repos(cache) if name == "repos" else akv.drop(cache, argument)
    return cache, np.concatenate(rows)


def assert_continues(model, history, completion, tolerance=1e-4):
    """The completion's log-probabilities are those of `replay`, and each token was the likeliest within tolerance."""
    ids = completion.token_ids
    logits = akv.replay(model, history.append(ids))[1]
    expected = np.asarray(jax.nn.log_softmax(logits))[len(history) - 1 : -1]
    np.testing.assert_allclose(completion.logprobs, expected[np.arange(len(ids)), ids], atol=tolerance, rtol=0)
    np.testing.assert_allclose(completion.logprobs, expected.max(-1), atol=2 * tolerance, rtol=0)


def fresh(seed, length):
    return np.random.default_rng(seed).integers(2, VOCAB, length).tolist()


def rolling(seed, turns, size=20):
    """The turns of a conversation that keeps its first ten tokens and its last two turns."""
    history = akv.History().append(fresh(seed, 10))
    for turn in range(turns):
        history = history.append(fresh(1000 * seed + turn + 1, size))
        if turn >= 2:
            history = history.drop(range(len(history) - 3 * size, len(history) - 2 * size)).repos()
        yield history
