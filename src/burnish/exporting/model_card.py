"""An export's README. Its prompts are in a section that is not uploaded."""

import re
from pathlib import Path

from huggingface_hub import ModelCardData

from burnish.data.columns import is_template, to_json
from burnish.recipe import Recipe
from burnish.run.checkpoint import Checkpoint

SIGNATURE = "Trained with Burnish."
_PROMPTS_START = "\n<!-- Burnish does not upload this section. -->\n"
_PROMPTS_END = "\n<!-- End of the section that is not uploaded. -->\n"


def remove_prompts(card: str) -> str:
    public_start, _, rest = card.partition(_PROMPTS_START)
    return public_start + (rest.rpartition(_PROMPTS_END)[2] if _PROMPTS_END in rest else "")


def is_unedited_card(card: str) -> bool:
    pattern = rf"---\n[^#]*---\n\n# [^\n]*\n\n{SIGNATURE}[^\n]*\n\n(\|[^\n]*\|\n)+"
    return bool(re.fullmatch(pattern, card))


def create_model_card(checkpoint: Checkpoint, is_merged: bool) -> str:
    """The card contains no training rows or local paths."""
    recipe, state = checkpoint.recipe, checkpoint.state

    def format_name(name: str) -> str:
        return "`" + re.sub(r"[^\w./ -]", "_", name) + "`"

    is_local = state["base"] != recipe.model or Path(recipe.model).is_absolute()
    base = Path(state["base"]).name if is_local else recipe.model
    header = ModelCardData(
        base_model=None if is_local or recipe.scratch else base,
        library_name="transformers" if is_merged else "peft",
        tags=["burnish"],
    )
    method: str = recipe.method
    if recipe.method != "full":
        method += f", rank {recipe.lora.rank}"
    if recipe.quantize != "none":
        method += f", on {recipe.quantize} weights"
    rows = {
        "objective": None if recipe.objective == "sft" else recipe.objective,
        "method": method + (", continuing an earlier adapter" if recipe.adapter else ""),
        "data": ", ".join(format_name(Path(source.path).name) for source in recipe.data),
        "prompts": _describe_prompts(recipe)
        and "trained with its own system prompt or prompt format",
        "steps": f"{checkpoint.step:,}",
        "optimizer": f"{recipe.optimizer}, lr {recipe.lr:g}, {recipe.schedule}",
        "context": recipe.context and f"extended to {recipe.context:,} tokens",
        "evaluation loss": state["eval_loss"] and f"{state['eval_loss']:.4f}",
    }
    subject = "A model" if is_merged else "An adapter"
    origin = "from random weights, in the shape of" if recipe.scratch else "from"
    usage = (
        "transformers' `from_pretrained` loads it."
        if is_merged
        else "`PeftModel.from_pretrained` loads it."
    )
    if not is_merged and (recipe.context or recipe.overrides or recipe.scratch):
        usage += (
            " Load the base model with the run's `model/config.json` and `ignore_mismatched_sizes`."
        )
    table = "".join(f"| {name} | {value} |\n" for name, value in rows.items() if value)
    return (
        f"---\n{header.to_yaml()}\n---\n\n# {subject} trained {origin} "
        f"{format_name(base)}\n\n{SIGNATURE} {usage}\n\n| | |\n|---|---|\n{table}"
    ) + _describe_prompts(recipe)


def _describe_prompts(recipe: Recipe) -> str:
    entries = []
    if recipe.system:
        entries.append(
            ("Send this system prompt; the chat template does not add it", recipe.system)
        )
    if recipe.template_variables:
        entries.append(("Pass these to `apply_chat_template`", to_json(recipe.template_variables)))
    for source in map(recipe.resolve_source, recipe.data):
        for template in (source.prompt, source.text):
            if template and is_template(template):
                entries.append(("Form the prompt with this Jinja template", template))
        if source.train_after:
            entries.append(("End the prompt with", source.train_after))
    if not entries:
        return ""
    text = "\n".join(
        f"{instruction}:\n\n{_fence_text(content)}"
        for instruction, content in dict.fromkeys(entries)
    )
    return f"{_PROMPTS_START}\n## Prompts\n\n{text}{_PROMPTS_END}"


def _fence_text(text: str) -> str:
    """Wrap `text` in a code block that `text` cannot close."""
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}\n"
