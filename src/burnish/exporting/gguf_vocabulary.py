"""Convert a tokenizer to GGUF fields, which select and configure one of llama.cpp's tokenizers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from burnish.data.chat_template import ChatTemplate
from burnish.data.diagnostics import RowError
from burnish.data.tokenizer_loading import load_tokenizer
from burnish.utils import terminal
from burnish.utils.errors import UserError

_SPACE = "▁"
_BYTE_TOKEN_PATTERN = re.compile(r"<0x[0-9A-F]{2}>")
_STOP_TOKEN_ROLES = ("eos", "eot", "eom")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_WORD_PREFIX, _UPPER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER, _WHITESPACE = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _WHITESPACE
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _WHITESPACE
_CASED_WORDS = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+|{_WORD_PREFIX}{_UPPER}+{_LOWER}*"
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _WHITESPACE
_QWEN3_5 = (
    rf"{_CONTRACTION}|{_WORD_PREFIX}"
    r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _WHITESPACE
)
_O200K = (
    f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _WHITESPACE
)
# llama.cpp's pre-tokenizer names, keyed by the split steps and BPE's `ignore_merges`.
_PRE_TOKENIZERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_QWEN3_5, "bytes"), False): "qwen35",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_O200K, "bytes"), False): "gpt-4o",
}
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
# Gemma's. It follows `_REPLACE`, so it finds no space to split at.
_SPLIT_AT_SPACE = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}
# llama.cpp omits control tokens from its output, and its Gemma 4 chat parser reads these.
_PARSED_TOKENS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}


@dataclass(frozen=True)
class GgufVocabulary:
    fields: dict[str, Any]
    template: ChatTemplate | None
    bos_text: str  # llama.cpp prepends this to every prompt.
    stop_texts: list[str]


def create_unsupported_error(feature: str) -> UserError:
    return UserError(
        f"Burnish cannot write GGUF for {feature}. "
        "Try llama.cpp's convert_hf_to_gguf.py on the run's model/ directory."
    )


def read_vocabulary(directory: Path, config: Any) -> GgufVocabulary:
    if not (directory / "tokenizer.json").is_file():
        raise create_unsupported_error("a model without tokenizer.json")
    # transformers rebuilds certain tokenizers on loading, and training used the rebuilt one.
    tokenizer = load_tokenizer(str(directory), False)
    tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str())
    model = tokenizer_json["model"]
    template_source = tokenizer.chat_template and tokenizer.get_chat_template()
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise create_unsupported_error(f"this variant of {model['type']} tokenizer")
    row_count = config.get_text_config().vocab_size
    # Gemma 3's text-only models have no embedding for the tokenizer's image token.
    tokenizer_json["added_tokens"] = [
        token
        for token in tokenizer_json["added_tokens"]
        if token["id"] < row_count or token["content"] != getattr(tokenizer, "image_token", None)
    ]
    tokens, token_types = _list_tokens(tokenizer_json, row_count)
    template = (
        ChatTemplate(template_source, tokenizer.special_tokens_map) if template_source else None
    )
    stop_ids = _read_stop_ids(directory, config, tokenizer)
    dropped_ids = stop_ids[len(_STOP_TOKEN_ROLES) :]
    if dropped_tokens := ", ".join(tokens[token_id] for token_id in dropped_ids):
        terminal.print_warning(
            f"GGUF holds three stop tokens, so llama.cpp may not stop at {dropped_tokens}."
        )

    bos_ids = _get_bos_ids(tokenizer, template)
    # If unset, the BOS token would be arbitrary.
    bos_candidates = (*bos_ids, tokenizer.bos_token_id, stop_ids[0])
    special_ids = {
        "bos": next(token_id for token_id in bos_candidates if token_id is not None),
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
        **dict(zip(_STOP_TOKEN_ROLES, stop_ids, strict=False)),
    }
    if model["byte_fallback"]:
        ggml_fields = _create_sentencepiece_fields(tokenizer_json, tokens, bool(template_source))
    else:
        ggml_fields = _create_byte_level_fields(tokenizer_json)
    for role, token_id in special_ids.items():
        if token_id is not None:
            ggml_fields[f"{role}_token_id"] = token_id
    ggml_fields |= {
        "tokens": tokens,
        "token_type": token_types,
        "add_bos_token": bool(bos_ids),
        "add_eos_token": False,
    }
    fields = {f"tokenizer.ggml.{key}": value for key, value in ggml_fields.items()}
    if template_source:
        fields["tokenizer.chat_template"] = template_source
        if (tool_template := tokenizer.get_chat_template(tools=[])) != template_source:
            fields["tokenizer.chat_template.tool_use"] = tool_template
    bos_text = "".join(tokens[token_id] for token_id in bos_ids)
    stop_texts = [tokenizer.decode([token_id]) for token_id in stop_ids]
    return GgufVocabulary(fields, template, bos_text, stop_texts)


def _list_tokens(tokenizer_json: dict[str, Any], row_count: int) -> tuple[list[str], list[int]]:
    """Return the token text and the token type of each of the embedding's `row_count` rows."""
    from gguf import TokenType

    entries_by_id = {}
    for text, token_id in tokenizer_json["model"]["vocab"].items():
        is_byte = tokenizer_json["model"]["byte_fallback"] and _BYTE_TOKEN_PATTERN.fullmatch(text)
        entries_by_id[token_id] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added_token in tokenizer_json["added_tokens"]:
        if added_token["lstrip"] or added_token["rstrip"] or added_token["single_word"]:
            raise create_unsupported_error(
                f"the token {added_token['content']}, which depends on the text around it"
            )
        text = added_token["content"]
        if added_token["special"] and text not in _PARSED_TOKENS:
            entries_by_id[added_token["id"]] = text, TokenType.CONTROL
        # Gemma's indentation tokens stay normal: llama.cpp prints a user-defined token's ▁ as is.
        elif set(text) != {_SPACE} or added_token["id"] not in entries_by_id:
            entries_by_id[added_token["id"]] = text, TokenType.USER_DEFINED
    if max(entries_by_id) >= row_count:
        raise UserError(
            f"The tokenizer has {max(entries_by_id) + 1:,} tokens, but the model only "
            f"{row_count:,} embeddings. Resize the embeddings, or use the model's own tokenizer."
        )
    entries = [
        entries_by_id.get(token_id, (f"<|unused row {token_id}|>", TokenType.UNUSED))
        for token_id in range(row_count)
    ]
    return [text for text, _ in entries], [int(token_type) for _, token_type in entries]


def _read_stop_ids(directory: Path, config: Any, tokenizer: Any) -> list[int]:
    """The tokenizer's EOS token comes first, because llama.cpp passes that one to the template."""
    path = directory / "generation_config.json"
    eos_ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    text_config = config.get_text_config()
    if eos_ids is None:
        eos_ids = getattr(config, "eos_token_id", text_config.eos_token_id)
    candidates = [tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])]
    valid_ids = range(text_config.vocab_size)
    stop_ids = [token_id for token_id in dict.fromkeys(candidates) if token_id in valid_ids]
    if not stop_ids:
        raise UserError(f"{directory} names no stop token. Set eos_token_id in {path.name}.")
    return stop_ids


def _get_bos_ids(tokenizer: Any, template: ChatTemplate | None) -> list[int]:
    """Return the BOS token, unless chats omit it: llama.cpp would prepend it to them too."""
    wrapped_ids, text_ids = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    bos_ids = wrapped_ids[: wrapped_ids.index(text_ids[0])]
    if len(bos_ids) > 1:
        raise create_unsupported_error("a tokenizer that starts a text with several tokens")
    if template is None:
        return bos_ids
    try:
        messages = template.dialect.format_messages([{"role": "user", "content": "a"}])
        chat_ids = tokenizer.encode(
            template.render(messages, None, prompt=True), add_special_tokens=False
        )
    except RowError:
        return bos_ids
    return bos_ids if chat_ids[:1] == bos_ids else []


def _flatten_steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        children = component.get("normalizers") or component.get("pretokenizers") or []
        return [step for child in children for step in _flatten_steps(child)]
    return [component] if component else []


def _create_byte_level_fields(tokenizer_json: dict[str, Any]) -> dict[str, Any]:
    if any(step["type"] != "NFC" for step in _flatten_steps(tokenizer_json["normalizer"])):
        raise create_unsupported_error("a tokenizer that rewrites text before it splits it")
    splits = []
    for step in _flatten_steps(tokenizer_json["pre_tokenizer"]):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                if step["use_regex"]:
                    splits.append("words")
                splits.append("bytes")
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(pattern)
            # OLMo's form keeps only the matches, and each known pattern matches all characters.
            case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
                splits.append(pattern)
            case _:
                splits.append("unknown")
    model = tokenizer_json["model"]
    name = _PRE_TOKENIZERS.get((tuple(splits), model["ignore_merges"]))
    other_name = _PRE_TOKENIZERS.get((tuple(splits), not model["ignore_merges"]))
    if not name and other_name and _has_only_reachable_tokens(tokenizer_json):
        name = other_name
    if not name:
        raise create_unsupported_error("the way that this tokenizer splits text")
    merges = [" ".join(pair) for pair in model["merges"]]
    if not merges:
        raise create_unsupported_error("a tokenizer without merges")
    return {"model": "gpt2", "pre": name, "merges": merges}


def _has_only_reachable_tokens(tokenizer_json: dict[str, Any]) -> bool:
    """If merging each token's bytes gives that token, `ignore_merges` changes no result."""
    model = tokenizer_json["model"]
    bpe = tokenizers.models.BPE(model["vocab"], [tuple(pair) for pair in model["merges"]])
    added_texts = {token["content"] for token in tokenizer_json["added_tokens"]}
    return all(len(bpe.tokenize(text)) == 1 for text in model["vocab"].keys() - added_texts)


def _create_sentencepiece_fields(
    tokenizer_json: dict[str, Any], tokens: list[str], has_chat_template: bool
) -> dict[str, Any]:
    """llama.cpp merges by score, so an earlier merge gets a higher score."""
    model = tokenizer_json["model"]
    normalizer_steps = _flatten_steps(tokenizer_json["normalizer"])
    match normalizer_steps + _flatten_steps(tokenizer_json["pre_tokenizer"]):
        case steps if steps in ([_PREPEND, _REPLACE], [_REPLACE], [_REPLACE, _SPLIT_AT_SPACE]):
            has_space_prefix = _PREPEND in steps
            added_tokens = tokenizer_json["added_tokens"]
            if has_space_prefix and any(token["normalized"] for token in added_tokens):
                raise create_unsupported_error(
                    "added tokens that are recognized only after a space"
                )
        case [
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": is_split}
        ]:
            if is_split and any(_SPACE in token[1:] for token in model["vocab"]):
                raise create_unsupported_error("a tokenizer that splits text inside its own tokens")
            # llama.cpp adds a space both at the start and after special tokens, or at neither.
            has_space_prefix = scheme == "always" or (scheme == "first" and not has_chat_template)
        case _:
            raise create_unsupported_error("the way that this tokenizer splits text")
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(model["merges"])])}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    return {
        "model": "llama",
        "pre": "default",
        "scores": scores,
        "add_space_prefix": has_space_prefix,
    }
