"""Generate with a trained model and its base model on the same prompts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from burnish.data.sampler import SampleReference
from burnish.inference.hf_generator import Completion, HFGenerator, PromptWithReference
from burnish.inference.model_source import ModelSource
from burnish.recipe import ModelOptions


def iterate_prompts(references: Iterable[SampleReference]) -> Iterator[PromptWithReference]:
    """In preference data, the chosen answer is the reference. Samples without one are skipped."""
    for store, index in references:
        if sequences := store[index].get_answer(is_chosen=True):
            yield PromptWithReference.from_sequence(sequences[-1])


def compare_completions(
    prompts: Sequence[PromptWithReference],
    max_new_tokens: int,
    model_source: ModelSource,
    options: ModelOptions,
) -> list[dict[str, Any]]:
    """Return a row for each prompt, with its "prompt" and "reference" texts.

    "after" is the trained model's `Completion`, and "before" is the base model's or None.
    """
    generator = HFGenerator(
        replace(options, model=model_source.model, revision=model_source.revision)
    )
    completions = generator.complete_prompts(prompts, max_new_tokens, "Model")
    base_completions: Sequence[Completion | None] = [None] * len(completions)
    rows = [
        {
            "prompt": generator.tokenizer.decode(prompt.prompt_ids),
            "reference": generator.decode_completion(prompt.reference_ids).text,
        }
        for prompt in prompts
    ]
    if model_source.base_model and (recipe := model_source.recipe):
        del generator.model
        base_options = replace(options, model=model_source.base_model, revision=recipe.revision)
        base_generator = HFGenerator(base_options)
        base_generator.copy_vocabulary(generator)
        if model_source.base_adapter:
            base_generator.load_adapter(model_source.base_adapter)
        base_completions = base_generator.complete_prompts(prompts, max_new_tokens, "Base model")
    return [
        row | {"before": base_completion, "after": completion}
        for row, base_completion, completion in zip(
            rows, base_completions, completions, strict=True
        )
    ]
