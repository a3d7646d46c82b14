"""Load the tokenizer, and set the run's chat template and special tokens on it."""

import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from burnish.data.adapter_tokens import read_adapter_stop_ids, read_adapter_token_ids
from burnish.data.chat_template import ChatTemplate
from burnish.data.diagnostics import RowError
from burnish.data.tokenizer_loading import load_tokenizer
from burnish.recipe import Recipe
from burnish.utils import terminal
from burnish.utils.errors import UserError, format_suggestion
from burnish.utils.text import read_text

_CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    bos_ids: list[int]  # The tokens that the tokenizer prepends to a text.
    eos_id: int
    template: ChatTemplate | None  # None unless the data has chats, or pairs converted to chats.
    tool_template: ChatTemplate | None  # Some models have a separate template for chats with tools.
    template_origin: str  # Where the template comes from, as shown to the user.
    renders_pairs_as_chats: bool  # Prompt-completion pairs are rendered with the chat template.
    stop_ids: list[int]  # The tokens that the model is trained to end generation with.
    new_token_ids: list[int]  # `add_tokens`, and the ChatML tokens if they are new to the model.
    original_size: int  # The tokenizer's size before any token was added.

    @property
    def renders_date(self) -> bool:
        templates = filter(None, (self.template, self.tool_template))
        return any(template.renders_date for template in templates)


def load_vocabulary(
    recipe: Recipe, has_chats: bool, has_pairs: bool, can_convert_pairs: bool
) -> Vocabulary:
    """`can_convert_pairs` allows rendering prompt-completion pairs with the chat template."""
    name = recipe.tokenizer or recipe.model
    tokenizer = _load_recipe_tokenizer(name, recipe)
    text_ids = tokenizer.encode("a", add_special_tokens=False)
    if not text_ids or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer files. Set tokenizer to where they are.")
    if (eos_id := tokenizer.eos_token_id) is None:
        raise UserError(f"The tokenizer of {name} has no end token, so no model can learn to stop.")
    ids_with_special_tokens = tokenizer.encode("a")
    bos_ids = ids_with_special_tokens[: ids_with_special_tokens.index(text_ids[0])]

    if recipe.tokenizer and not recipe.scratch:
        _check_token_ids_match_model(tokenizer, recipe)
    original_size = len(tokenizer)
    tokenizer.add_tokens([*map(_create_added_token, recipe.add_tokens)])
    new_token_ids = tokenizer.convert_tokens_to_ids(recipe.add_tokens)
    adapter_stop_ids = []
    if recipe.adapter:
        new_token_ids = [*dict.fromkeys(read_adapter_token_ids(recipe.adapter) + new_token_ids)]
        adapter_stop_ids = read_adapter_stop_ids(recipe.adapter)

    setting, model_template = recipe.chat_template, tokenizer.chat_template
    renders_pairs_as_chats = (
        can_convert_pairs and setting != "none" and bool(setting or model_template)
    )
    needs_template = has_chats or (has_pairs and renders_pairs_as_chats)
    if setting == "none" and has_chats:
        raise UserError("Chats need a template, and chat_template is none. Leave it out.")
    if recipe.system and not needs_template:
        raise UserError(
            "system needs chats. For prompts and completions, set chat_template: chatml."
        )
    if not needs_template:
        if recipe.template_variables:
            raise UserError("template_variables needs a chat template, and this data uses none.")
        if setting == "none":
            tokenizer.chat_template = None
        return Vocabulary(
            tokenizer,
            bos_ids,
            eos_id,
            None,
            None,
            "",
            False,
            list(dict.fromkeys([eos_id, *adapter_stop_ids])),
            new_token_ids,
            original_size,
        )

    origin = setting or ("the model's own" if model_template else "chatml")
    if origin == "chatml":
        source = files("burnish.data").joinpath("chatml.jinja").read_text()
        tokenizer.chat_template = "{{- bos_token }}\n" + source if bos_ids else source
        if _CHATML_TOKENS[1] not in str(model_template) + tokenizer.eos_token:
            tokenizer.add_tokens(_CHATML_TOKENS, special_tokens=True)
            new_token_ids += tokenizer.convert_tokens_to_ids(_CHATML_TOKENS)
    elif setting:
        tokenizer.chat_template = _read_template_file(setting)
    variables, date = tokenizer.special_tokens_map | recipe.template_variables, recipe.template_date
    template = ChatTemplate(tokenizer.get_chat_template(), variables, date)
    tool_template = ChatTemplate(tokenizer.get_chat_template(tools=[]), variables, date)
    for variable in recipe.template_variables:
        if variable not in template.source + tool_template.source:
            hint = format_suggestion(variable, re.findall(r"\w+", template.source))
            raise UserError(f"The chat template has no variable {variable!r}.{hint}")
    try:
        delimiters, call_stop_token = template.answer_delimiters, tool_template.call_stop_token
    except RowError as error:
        raise UserError(f"Even for a single question and answer: {error}") from None
    stop_tokens = [delimiters.stop_token]
    if delimiters.omits_stop_token:
        stop_tokens.append(call_stop_token)
    added_token_ids = tokenizer.get_added_vocab()
    stop_ids = [added_token_ids[token] for token in stop_tokens if token in added_token_ids]
    if delimiters.stop_token not in added_token_ids:
        origin += (
            f"; its {delimiters.stop_token} is not a token of the tokenizer, so generation will "
            "not stop at it unless add_tokens names it"
        )
    return Vocabulary(
        tokenizer,
        bos_ids,
        eos_id,
        template,
        tool_template,
        origin,
        renders_pairs_as_chats,
        list(dict.fromkeys([*stop_ids, eos_id, *adapter_stop_ids])),
        new_token_ids,
        original_size,
    )


def _read_template_file(path: str) -> str:
    if not Path(path).is_file():
        raise UserError(f"chat_template is chatml, none or a file; there is no file {path}.")
    if Path(path).suffix.lower() == ".json":
        raise UserError(f"{path} is JSON. Put its chat_template's text in a .jinja file.")
    return read_text(Path(path))


def _create_added_token(text: str) -> AddedToken:
    """Only a bracketed `text` is special: decoding can skip special tokens, which loses words."""
    is_bracketed = (text[0], text[-1]) in (("<", ">"), ("[", "]"))
    return AddedToken(text, special=is_bracketed, normalized=False)


def _check_token_ids_match_model(tokenizer: Any, recipe: Recipe) -> None:
    """The model's embeddings are invalid if `tokenizer` assigns different IDs to its tokens."""
    try:
        expected_ids = _load_recipe_tokenizer(recipe.model, recipe).get_vocab()
    except UserError:  # A model without a tokenizer is the most common reason to set `tokenizer`.
        return
    actual_ids = tokenizer.get_vocab()
    match_count = sum(actual_ids.get(token) == token_id for token, token_id in expected_ids.items())
    if len(expected_ids) > 100 and match_count < 0.9 * len(expected_ids):
        problem = f"{recipe.tokenizer} has different token IDs from the tokenizer of {recipe.model}"
        if recipe.method != "full":
            raise UserError(f"{problem}. Drop tokenizer, or set scratch or method: full.")
        terminal.print_warning(f"{problem}, so the embeddings have to be retrained.")


def _load_recipe_tokenizer(name: str, recipe: Recipe) -> Any:
    revision = recipe.revision if name == recipe.model else None
    return load_tokenizer(name, recipe.trust_remote_code, revision, recipe.defaults_version)
