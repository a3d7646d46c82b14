"""`burnish chat`: stream a model's answers to prompts that are formatted as in training."""

import sys
from collections.abc import Iterator
from typing import Any

import transformers

from burnish.data.columns import is_template
from burnish.data.encoder import RowEncoder
from burnish.data.readers.row import Row, RowLocation
from burnish.data.row_function import load_row_function
from burnish.data.row_template import get_referenced_columns, render_row_template
from burnish.data.vocabulary import load_vocabulary
from burnish.inference.hf_generator import HFGenerator, PromptWithReference
from burnish.inference.model_source import ModelSource
from burnish.model.config import get_model_limits
from burnish.recipe import ModelOptions, commands, load_recipe
from burnish.utils import terminal
from burnish.utils.errors import UserError


class _StdoutStreamer(transformers.TextStreamer):
    """Prints generated text as it is decoded, without the stop token."""

    def __init__(self, generator: HFGenerator) -> None:
        super().__init__(
            generator.tokenizer, skip_prompt=True, skip_special_tokens=generator.is_encoder_decoder
        )
        self.stop_ids = generator.stop_ids

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or value.flatten()[0].item() not in self.stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if sys.stdout.isatty():
            text = terminal.escape_control_characters(text)
        print(text, end="\n" if stream_end else "", flush=True)


class ChatSession:
    """Encodes each turn with the `RowEncoder` that training uses, and a placeholder answer."""

    def __init__(self, model_source: ModelSource, overrides: dict[str, Any]) -> None:
        self.prompt_template: str | None = None
        self.train_after = ""
        if run_recipe := model_source.recipe:
            source = run_recipe.resolve_source(run_recipe.data[0])
            inherited: dict[str, Any] = {
                "system": run_recipe.system,
                "template_variables": run_recipe.template_variables,
                "precision": "fp32" if run_recipe.precision == "fp32" else "auto",
            }
            overrides = inherited | overrides
            overrides["chat_template"] = "none" if run_recipe.chat_template == "none" else None
            self.train_after = source.train_after or ""
            if source.prompt and is_template(source.prompt) and not source.function:
                if len(get_referenced_columns(source.prompt)) == 1:
                    self.prompt_template = source.prompt
                else:
                    terminal.print_warning(
                        f"The model was trained on prompts of the form {source.prompt!r}."
                    )
        recipe = load_recipe(None, model=model_source.model, data="chat", **overrides)
        model_options = ModelOptions.from_recipe(recipe, method=None)
        self.generator = HFGenerator(model_options)
        limits = get_model_limits(self.generator.model.config, model_options)
        can_use_chat_template = not (limits.is_encoder_decoder or self.train_after)
        vocabulary = load_vocabulary(recipe, False, True, can_use_chat_template)
        self.encoder = RowEncoder(
            recipe, recipe.data[0], load_row_function(None, 0), vocabulary, limits
        )
        self.is_multi_turn = vocabulary.renders_pairs_as_chats
        self.history: list[dict[str, str]] = []

    def _encode_prompt(self, text: str) -> list[int]:
        """Drops the oldest turns from `history` until the prompt fits the context length."""
        while True:
            values: dict[str, Any] = {"prompt": text, "completion": "a"}
            if self.is_multi_turn:
                values = {"messages": [*self.history, *_create_turns(text, "a")]}
            ((encoded,),) = self.encoder([Row(values, RowLocation("chat", "turn", 1), [0])], 0)
            if encoded.sequences:
                return PromptWithReference.from_sequence(encoded.sequences[-1]).prompt_ids
            if not self.history:
                problem = encoded.problems[-1]
                cause = problem.message
                if problem.max_length:
                    cause = "It is longer than the model's context."
                raise UserError(f"Cannot answer this prompt. {cause}")
            del self.history[:2]

    def generate_answer(self, text: str, max_new_tokens: int, temperature: float) -> str:
        if self.prompt_template:
            columns = get_referenced_columns(self.prompt_template)
            text = render_row_template(self.prompt_template, dict.fromkeys(columns, text))
        if self.train_after and not text.endswith(self.train_after):
            terminal.print_warning(
                f"The model was trained with train_after: {self.train_after!r}; end the prompt "
                "with that text."
            )
        sampling_options = {}
        if temperature:
            sampling_options = {"do_sample": True, "temperature": temperature, "top_k": 0}
        prompt_ids = self._encode_prompt(text)
        streamer = _StdoutStreamer(self.generator)
        (completion,) = self.generator.generate(
            [prompt_ids], max_new_tokens, streamer=streamer, **sampling_options
        )
        if not completion.has_stop_token:
            terminal.print_warning(
                "The answer was truncated. Increase --max-new-tokens, up to the context length."
            )
        if self.is_multi_turn and completion.text.strip():
            self.history += _create_turns(text, completion.text)
        return completion.text


def _create_turns(prompt: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def run_chat(
    model_source: ModelSource, overrides: dict[str, Any], options: commands.ChatOptions
) -> str | None:
    """Return the answer to `options.prompt`, or without it, answer each line of stdin."""
    if options.prompt is not None and not options.prompt.strip():
        raise UserError("The prompt is empty.")
    session = ChatSession(model_source, overrides)
    if options.prompt:
        return session.generate_answer(options.prompt, options.max_new_tokens, options.temperature)
    for line in _read_prompts():
        if not sys.stdin.isatty():  # The lines of a file or pipe are independent prompts.
            session.history.clear()
        try:
            if line == "/new":
                session.history.clear()
            else:
                prompt = line.replace("\\n", "\n")
                session.generate_answer(prompt, options.max_new_tokens, options.temperature)
        except UserError as error:
            terminal.print_warning(str(error))
    return None


def _read_prompts() -> Iterator[str]:
    """Yield the non-blank lines of stdin. Writes to stderr, so that stdout has only answers."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        terminal.stderr_console.print(
            "Type a prompt. /new clears the conversation, and Ctrl-D exits."
        )
    while True:
        print("> " if is_interactive else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
