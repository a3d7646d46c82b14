"""Tiny tokenizers and random models, created locally. Nothing is downloaded."""

import contextlib
import gc
import io
import json
import os

os.environ["HF_HUB_OFFLINE"] = "1"

import hypothesis
import pytest
import tokenizers
import torch
import transformers
from processes import REPORT_ANSWER_TOKEN_COUNT
from tiny import CHATML, WORDS, create_tiny_config

import burnish
from burnish.evaluation import report_data
from burnish.model.config import get_model_class

report_data._MAX_ANSWER_TOKENS = REPORT_ANSWER_TOKEN_COUNT
hypothesis.settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    """Freeze imported objects, so that each run's garbage collection does not scan them."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports its frozen objects as leaks at exit.


def create_byte_level_tokenizer(special_tokens):
    """Like GPT-2's: no BOS token, and the last of `special_tokens` is both EOS and padding."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=380,
        special_tokens=special_tokens,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([WORDS] * 5, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special_tokens[-1], pad_token=special_tokens[-1]
    )


def create_sentencepiece_tokenizer():
    """Like Llama 2's: adds a BOS token and a prefix space."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=120, special_tokens=["<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator([WORDS] * 5, trainer)
    serialized = json.loads(backend.to_str())
    vocabulary = serialized["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(serialized))
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    def create_model(model_type="llama", tokenizer=None, dtype=torch.float32, **settings):
        directory = tmp_path_factory.mktemp(model_type)
        tokenizer = tokenizer or create_byte_level_tokenizer(["<|endoftext|>"])
        tokenizer.save_pretrained(directory)
        settings = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} | settings
        torch.manual_seed(0)
        config = create_tiny_config(model_type, **settings)
        get_model_class(config).from_config(config).to(dtype).save_pretrained(directory)
        return str(directory)

    return create_model


@pytest.fixture(scope="session")
def base_model(make_model):
    return make_model()


@pytest.fixture(scope="session")
def instruct_model(make_model):
    """A model whose chat template, like SmolLM2's, does not render tools."""
    tokenizer = create_byte_level_tokenizer(["<|im_start|>", "<|im_end|>"])
    tokenizer.chat_template = CHATML
    return make_model(tokenizer=tokenizer)


@pytest.fixture(scope="session")
def llama2_model(make_model):
    return make_model(tokenizer=create_sentencepiece_tokenizer())


@pytest.fixture(autouse=True, scope="session")
def _isolate_tuning_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _freeze_new_imports():
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def preview_json(base_model):
    """A function that returns the parsed output of `preview --json`."""

    def run_preview(data, model=base_model, **settings):
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            burnish.preview(model=model, data=data, json=True, **settings)
        return [json.loads(line) for line in stdout.getvalue().splitlines()]

    return run_preview


@pytest.fixture(scope="session")
def preview_text(preview_json, base_model):
    """A function that returns each example as text, with the trained spans in «»."""

    def run_preview(data, model=base_model, **settings):
        tokenizer, texts = transformers.AutoTokenizer.from_pretrained(model), []
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        for example in preview_json(data, model, **settings):
            token_ids, loss_mask = example["input_ids"], [0, *example["trained"], 0]
            text = tokenizer.decode(token_ids)
            for index in reversed(range(len(token_ids) + 1)):
                if loss_mask[index] != loss_mask[index + 1]:
                    offset = len(tokenizer.decode(token_ids[:index]))
                    bracket = "«" if loss_mask[index + 1] else "»"
                    text = text[:offset] + bracket + text[offset:]
            texts.append(text)
        return texts

    return run_preview
