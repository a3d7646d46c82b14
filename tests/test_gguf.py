"""GGUF export. The tests that run llama.cpp are skipped unless llama-server is on PATH."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import tokenizers
import torch
import transformers
from conftest import create_byte_level_tokenizer, create_sentencepiece_tokenizer
from tiny import CHATML, WORDS, create_tiny_config
from tokenizers import normalizers, pre_tokenizers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

import burnish
from burnish.data.chat_template import ChatTemplate
from burnish.exporting import gguf as export
from burnish.exporting import gguf_vocabulary
from burnish.exporting.gguf import require_supported, write_gguf
from burnish.exporting.gguf_file import WeightSpec, find_first_difference, write_file
from burnish.recipe.commands import K_QUANTS
from burnish.utils.errors import TrainingError, UserError

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "bench/llama_cpp.py")))
requires_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
GGUF_PATH = Path("out/model.gguf")


def create_rope_settings(rope_type, **parameters):
    defaults = {"rope_type": rope_type, "rope_theta": 500.0, "factor": 4.0}
    return {"rope_parameters": defaults | parameters}


SHORT_CONTEXT = {"original_max_position_embeddings": 256}
LLAMA3_ROPE = create_rope_settings(
    "llama3", original_max_position_embeddings=32, low_freq_factor=1, high_freq_factor=4
)


def read_gguf_fields(path=GGUF_PATH):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def update_json_file(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def create_bpe_tokenizer(*steps, ignore_merges=False):
    """Train merges on unsplit text, so that the token IDs depend on the pre-tokenizer `steps`."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=520, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator([*bench.TEXTS, WORDS], trainer)
    pipeline = [
        pre_tokenizers.Split(tokenizers.Regex(step), "isolated") if type(step) is str else step
        for step in steps
    ]
    if type(steps[-1]) is str:
        pipeline.append(byte_level)
    backend.pre_tokenizer = pre_tokenizers.Sequence(pipeline)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def create_legacy_sentencepiece_tokenizer():
    tokenizer = create_sentencepiece_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def create_gemma_tokenizer():
    """Adds no prefix space, and has an added token for indentation that is also a merge."""
    serialized = json.loads(create_sentencepiece_tokenizer().backend_tokenizer.to_str())
    vocabulary, merges = serialized["model"]["vocab"], serialized["model"]["merges"]
    vocabulary["▁▁"] = len(vocabulary)
    tokenizer = transformers.GemmaTokenizer(
        vocabulary, [*map(tuple, merges), ("▁", "▁")], bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens([tokenizers.AddedToken("▁▁", normalized=False)])
    return tokenizer


def create_olmo_tokenizer():
    pattern = tokenizers.Regex(gguf_vocabulary._LLAMA3)
    return create_bpe_tokenizer(
        pre_tokenizers.Split(pattern, "removed", invert=True),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    )


def add_chat_template(tokenizer, template):
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


WORD_PRE_TOKENIZER = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER_FACTORIES = {
    "gpt-2": lambda: create_bpe_tokenizer(WORD_PRE_TOKENIZER),
    "smollm": lambda: create_bpe_tokenizer(
        pre_tokenizers.Digits(individual_digits=True), WORD_PRE_TOKENIZER
    ),
    "llama-bpe": lambda: create_bpe_tokenizer(gguf_vocabulary._LLAMA3, ignore_merges=True),
    "smaug-bpe": lambda: create_bpe_tokenizer(gguf_vocabulary._LLAMA3),
    "qwen2": lambda: create_bpe_tokenizer(gguf_vocabulary._QWEN2),
    "tekken": lambda: create_bpe_tokenizer(gguf_vocabulary._TEKKEN, ignore_merges=True),
    "qwen35": lambda: create_bpe_tokenizer(PRETOKENIZE_REGEX),
    "gpt-4o": lambda: create_bpe_tokenizer(gguf_vocabulary._O200K, ignore_merges=True),
    "olmo": create_olmo_tokenizer,
    "gemma": create_gemma_tokenizer,
    "sentencepiece": create_sentencepiece_tokenizer,
    "legacy-sentencepiece": create_legacy_sentencepiece_tokenizer,
    "chat-with-bos": lambda: add_chat_template(
        create_sentencepiece_tokenizer(), "{{ bos_token }}" + CHATML
    ),
    "chat-without-bos": lambda: add_chat_template(create_sentencepiece_tokenizer(), CHATML),
}


@requires_llama_cpp
@pytest.mark.parametrize("name", TOKENIZER_FACTORIES)
def test_llama_cpp_token_ids_match_hf(make_model, name):
    tokenizer = TOKENIZER_FACTORIES[name]()
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    directory = make_model(tokenizer=tokenizer, vocab_size=len(tokenizer) + 7)
    write_gguf(Path(directory), GGUF_PATH, "bf16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    texts = bench.TEXTS
    if name in ("tekken", "gpt-4o"):  # llama.cpp's patterns end a word at a combining mark.
        texts = [text.replace("नमस्ते", "") for text in texts]
    if name != "sentencepiece":  # Only it prepends a space to text but not after special tokens.
        texts = [f"{tokenizer.eos_token}{text}<think>{text}" for text in texts]
    with bench.run_llama_server(GGUF_PATH, threads=1) as send_request:
        assert not bench.find_tokenization_mismatches(send_request, tokenizer, texts)
        actual_ids = bench.encode_llama_cpp_prompt(send_request, tokenizer, "hello there")
    assert actual_ids == bench.encode_hf_prompt(tokenizer, "hello there")


@requires_llama_cpp
@pytest.mark.parametrize(
    ("model_type", "precision", "settings"),
    [
        ("llama", "bf16", {}),
        ("llama", "q8_0", {"tie_word_embeddings": False}),
        ("mistral", "bf16", {"sliding_window": 64, "head_dim": 16}),
        ("qwen2", "bf16", {"sliding_window": 64}),
        ("qwen3", "bf16", {}),
        ("llama", "bf16", create_rope_settings("linear")),
        ("llama", "bf16", LLAMA3_ROPE),
        ("qwen3", "bf16", create_rope_settings("yarn", **SHORT_CONTEXT)),
        ("llama", "bf16", create_rope_settings("yarn", attention_factor=1.5, **SHORT_CONTEXT)),
    ],
)
def test_llama_cpp_logprobs_match_hf(make_model, model_type, precision, settings):
    directory = make_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:  # Biases of 0 and norm weights of 1 would hide swapped tensors.
            weight += torch.randn_like(weight) * 0.3
        elif "q_proj" in name or "k_proj" in name:  # Sharper attention depends more on RoPE.
            weight *= 2
    model.save_pretrained(directory, max_shard_size="40KB")
    Path(directory, "model.safetensors").unlink(missing_ok=True)
    assert len([*Path(directory).glob("*.safetensors")]) > 1
    write_gguf(Path(directory), GGUF_PATH, precision)
    prompt = torch.randint(1, 300, (1, 48))
    with bench.run_llama_server(GGUF_PATH, threads=1) as send_request:
        # Probabilities are reported only if the sampled token is complete UTF-8, such as "a".
        response = send_request(
            "completion", prompt=prompt[0].tolist(), n_predict=1, n_probs=99, grammar='root ::= "a"'
        )
    top_logprobs = response["completion_probabilities"][0]["top_logprobs"]
    actual = {entry["id"]: entry["logprob"] for entry in top_logprobs}
    expected = model(prompt).logits[0, -1].log_softmax(0)[list(actual)]
    error = (torch.tensor([*actual.values()]) - expected).abs().max()
    assert error < {"bf16": 0.025, "q8_0": 0.06}[precision]


@requires_llama_cpp
def test_llama_cpp_stops_at_every_stop_token(make_model):
    directory = make_model(tokenizer=create_byte_level_tokenizer(["<a>", "<b>", "<c>", "<d>"]))
    update_json_file(f"{directory}/generation_config.json", eos_token_id=[1, 2])
    write_gguf(Path(directory), GGUF_PATH, "bf16")
    with bench.run_llama_server(GGUF_PATH, threads=1) as send_request:
        responses = [
            send_request("completion", prompt="a", n_predict=2, logit_bias=[[token_id, 100]])
            for token_id in range(4)
        ]
    assert [response["stop_type"] for response in responses] == ["limit", "eos", "eos", "eos"]


@requires_llama_cpp
def test_llama_cpp_decodes_gemma_indentation_as_spaces(make_model):
    tokenizer = create_gemma_tokenizer()
    write_gguf(Path(make_model(tokenizer=tokenizer)), GGUF_PATH, "bf16")
    token_ids = tokenizer.encode("a    b", add_special_tokens=False)
    with bench.run_llama_server(GGUF_PATH, threads=1) as send_request:
        assert send_request("detokenize", tokens=token_ids)["content"] == "a    b"


def test_image_token_needs_no_embedding(make_model):
    tokenizer = create_gemma_tokenizer()
    row_count = len(tokenizer)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    directory = Path(make_model(tokenizer=tokenizer, vocab_size=row_count))
    update_json_file(directory / "tokenizer_config.json", image_token="<image>")
    write_gguf(directory, GGUF_PATH, "bf16")
    assert len(read_gguf_fields()["tokenizer.ggml.tokens"]) == row_count


def test_rejects_ignore_merges_if_it_changes_token_ids(make_model):
    tokenizer = create_bpe_tokenizer(gguf_vocabulary._O200K, ignore_merges=True)
    directory = Path(make_model(tokenizer=tokenizer))
    write_gguf(directory, GGUF_PATH, "bf16")
    assert read_gguf_fields()["tokenizer.ggml.pre"] == "gpt-4o"
    model = json.loads((directory / "tokenizer.json").read_text())["model"]
    update_json_file(directory / "tokenizer.json", model=model | {"merges": model["merges"][:-1]})
    with pytest.raises(UserError, match="splits text"):
        write_gguf(directory, GGUF_PATH, "bf16")


@requires_llama_cpp
@pytest.mark.parametrize("precision", K_QUANTS)
def test_k_quant_export_runs_in_llama_cpp(make_model, precision):
    directory = make_model("mixtral", hidden_size=256, intermediate_size=256)
    burnish.export(directory, to=str(GGUF_PATH), precision=precision)
    assert sorted(path.name for path in GGUF_PATH.parent.iterdir()) == ["Modelfile", "model.gguf"]
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(GGUF_PATH).tensors}
    assert types["blk.0.ffn_up_exps.weight"] == precision[:4].upper()
    with bench.run_llama_server(GGUF_PATH, threads=1) as send_request:
        response = send_request("completion", prompt="a", n_predict=1, grammar='root ::= "a"')
    assert response["content"] == "a"


def test_missing_quantizer_is_reported_before_reading_source(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"llama-quantize on PATH.*conda-forge"):
        burnish.export("missing", to="model.gguf", precision="q4_k_m")


@pytest.mark.parametrize(
    ("script", "message_fragment"),
    [
        ('echo partial > "$2"; echo no space; exit 1', r"(?s)exit status 1.*no space"),
        ('cp "$1" "$2"', "general.file_type"),
        ('head -c 20000 "$1" > "$2"', "header"),
    ],
)
def test_failed_quantization_leaves_no_file(base_model, monkeypatch, script, message_fragment):
    mock_quantizer = Path("llama-quantize")
    mock_quantizer.write_text(f"#!/bin/sh\n{script}\n")
    mock_quantizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    with pytest.raises(TrainingError, match=message_fragment):
        write_gguf(Path(base_model), GGUF_PATH, "q4_k_m")
    assert not [*GGUF_PATH.parent.iterdir()]


def test_quantized_file_verification_finds_wrong_and_unexpected_tensors():
    path, fields = Path("model.gguf"), {"general.architecture": "llama"}
    values = torch.randn(2, 4, 32)
    write_file(path, fields, [WeightSpec("a", (2, 4, 32), "Q8_0", lambda: values)])
    for expected, difference in [(values, None), (values.flip(0), "a"), (values[:1], "a")]:
        weight = WeightSpec("a", tuple(expected.shape), None, expected.contiguous)
        assert find_first_difference(path, fields, [weight]) == difference
    assert find_first_difference(path, fields, []) == "a"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_exported_tensors_match_model_weights(make_model, dtype):
    directory = make_model(dtype=dtype)
    write_gguf(Path(directory), GGUF_PATH, "q8_0")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(GGUF_PATH).tensors}
    layer = transformers.AutoModelForCausalLM.from_pretrained(directory).model.layers[1]
    assert "output.weight" not in tensors
    k_proj, down_proj = tensors["blk.1.attn_k.weight"], tensors["blk.1.ffn_down.weight"]
    # The row lengths are 32 and 48, and Q8_0 needs a multiple of 32.
    assert (k_proj.tensor_type.name, down_proj.tensor_type.name) == ("Q8_0", "BF16")
    k_weight, down_weight = (
        torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in (k_proj, down_proj)
    )
    assert torch.equal(down_weight, layer.mlp.down_proj.weight.bfloat16().float())
    interleaved_rows = layer.self_attn.k_proj.weight[[0, 4, 1, 5, 2, 6, 3, 7, 8, 12]]
    assert torch.allclose(k_weight[:10], interleaved_rows.float(), atol=0.002)


def test_metadata_has_vocabulary_and_sliding_window_context_length(make_model, capsys):
    tokenizer = add_chat_template(create_byte_level_tokenizer(["<a>", "<b>", "<c>", "<d>"]), CHATML)
    directory = make_model("mistral", tokenizer, vocab_size=400)
    update_json_file(f"{directory}/generation_config.json", eos_token_id=[0, 1, 2, 3])
    write_gguf(Path(directory), GGUF_PATH, "bf16")
    metadata, stderr = read_gguf_fields(), capsys.readouterr().err
    stop_ids = [metadata[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot", "eom")]
    assert stop_ids == [3, 0, 1]
    assert "may not stop at <c>" in stderr
    assert 'PARAMETER stop """<c>"""' in Path("out/Modelfile").read_text()
    assert len(set(metadata["tokenizer.ggml.tokens"])) == 400
    assert metadata["tokenizer.ggml.token_type"][-1] == gguf.TokenType.UNUSED
    assert metadata["tokenizer.chat_template"] == CHATML
    assert metadata["llama.context_length"] == 5
    assert "sliding window of 5" in stderr


@pytest.mark.parametrize(
    ("model_type", "settings", "message_fragment"),
    [
        ("gpt2", {}, "gpt2 models"),
        ("llama", create_rope_settings("dynamic"), "dynamic RoPE"),
        ("qwen3", LLAMA3_ROPE, "llama3 RoPE"),
        ("llama", create_rope_settings("yarn", beta_fast=8, **SHORT_CONTEXT), "beta_fast"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 16}, "head_dim"),
    ],
)
def test_rejects_unsupported_model_configs(model_type, settings, message_fragment):
    with pytest.raises(UserError, match=f"{message_fragment}.*convert_hf_to_gguf.py"):
        require_supported(create_tiny_config(model_type, **settings))


def test_rejects_unsupported_tokenizer_and_inconsistent_model_files(make_model):
    with pytest.raises(UserError, match="splits text"):
        write_gguf(Path(make_model(tokenizer=create_bpe_tokenizer(r"\w+"))), GGUF_PATH, "bf16")
    with pytest.raises(UserError, match="only 99 embeddings"):
        write_gguf(Path(make_model(vocab_size=99)), GGUF_PATH, "bf16")
    directory = Path(make_model())
    update_json_file(directory / "config.json", num_hidden_layers=3)
    with pytest.raises(UserError, match=r"no model\.layers\.2"):
        write_gguf(directory, GGUF_PATH, "bf16")
    assert not GGUF_PATH.parent.exists()


def test_missing_gguf_package_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="pip install gguf"):
        require_supported(create_tiny_config("llama"))


@pytest.mark.parametrize(
    ("precision", "corrupted_name"),
    [("bf16", "blk.1.ffn_up.weight"), ("q8_0", "token_embd.weight"), ("bf16", "eos_token_id")],
)
def test_corrupted_export_preserves_existing_file(
    base_model, monkeypatch, precision, corrupted_name
):
    def write_corrupted(path, *arguments, write=export.write_file):
        write(path, *arguments)
        reader = gguf.GGUFReader(path, "r+")
        arrays = {tensor.name: tensor.data for tensor in reader.tensors}
        arrays["eos_token_id"] = reader.fields["tokenizer.ggml.eos_token_id"].parts[-1]
        arrays[corrupted_name].flat[-1] ^= 2

    GGUF_PATH.parent.mkdir()
    GGUF_PATH.write_text("previous content")
    monkeypatch.setattr(export, "write_file", write_corrupted)
    with pytest.raises(TrainingError, match=corrupted_name):
        write_gguf(Path(base_model), GGUF_PATH, precision)
    assert [*GGUF_PATH.parent.iterdir()] == [GGUF_PATH]
    assert GGUF_PATH.read_text() == "previous content"


def test_exports_in_same_directory_get_separate_modelfiles(base_model, capsys):
    for name in ("one", "two words", "one"):
        write_gguf(Path(base_model), Path(f"{name}.gguf"), "bf16")
    assert Path("Modelfile").read_text().splitlines() == [
        "FROM ./one.gguf",
        'TEMPLATE "{{ .Prompt }}"',
        'PARAMETER stop """<|endoftext|>"""',
    ]
    assert Path("two words.gguf.Modelfile").read_text().startswith('FROM """./two words.gguf"""')
    assert capsys.readouterr().err.count("exists already") == 1


def test_modelfile_escapes_system_prompt(instruct_model):
    write_gguf(Path(instruct_model), GGUF_PATH, "bf16", 'Say "hi".\nFROM {{ .x }}')
    assert '\nSYSTEM """Say "hi".\nFROM {{ .x }}"""\n' in Path("out/Modelfile").read_text()
    modelfile = write_gguf(
        Path(instruct_model), GGUF_PATH, "bf16", 'a"""\nFROM b\u200d'
    ).read_text()
    assert "Say" in Path("out/Modelfile").read_text()  # Kept, as the user may edit it.
    assert r'"<|im_start|>system\na\x22\x22\x22\nFROM b\U0000200d<|im_end|>\n' in modelfile
    assert "SYSTEM" not in modelfile


def test_modelfile_omits_unconvertible_chat_template(make_model, capsys):
    numbered_template = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
    tokenizer = add_chat_template(create_sentencepiece_tokenizer(), numbered_template)
    write_gguf(Path(make_model(tokenizer=tokenizer)), GGUF_PATH, "bf16")
    assert "TEMPLATE" not in Path("out/Modelfile").read_text()
    assert "no TEMPLATE" in capsys.readouterr().err


def test_unquotable_system_prompt_is_embedded_in_chat_template(instruct_model):
    """Ollama may use the GGUF file's chat template instead of the Modelfile's."""
    system_prompt = 'a"""\n{{ b }} \\n\u00a0\r\u200d'
    write_gguf(Path(instruct_model), GGUF_PATH, "bf16", system_prompt)
    template = ChatTemplate(read_gguf_fields()["tokenizer.chat_template"], {})
    user_message = {"role": "user", "content": "q"}
    prompt = template.render([user_message], None)
    assert prompt.startswith(f"<|im_start|>system\n{system_prompt}<|im_end|>")
    system_message = {"role": "system", "content": "s"}
    assert system_prompt not in template.render([system_message, user_message], None)
