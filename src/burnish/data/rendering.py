"""Render a row's content as text segments, each of which is either trained or masked."""

from dataclasses import replace

from burnish.data.content import Chat, Content, Pretokenized, PromptCompletion
from burnish.data.control_tokens import ControlTokenEscaper, find_control_tokens, find_end_tokens
from burnish.data.diagnostics import RowError
from burnish.data.turns import Segment, render_chat_segments
from burnish.data.vocabulary import Vocabulary
from burnish.recipe import Recipe, Source


class Renderer:
    def __init__(
        self, recipe: Recipe, source: Source, vocabulary: Vocabulary, is_encoder_decoder: bool
    ) -> None:
        self.recipe, self.source, self.vocabulary = recipe, source, vocabulary
        self.is_encoder_decoder = is_encoder_decoder
        self.end_tokens = find_end_tokens(vocabulary)
        self.escaper = ControlTokenEscaper(find_control_tokens(vocabulary))

    def render_content(self, content: Content) -> tuple[list[list[Segment]], bool]:
        """Return each sequence's segments, and whether a control token was escaped."""
        if not (escaped := self._escape_control_tokens(content)):
            return self._render_segments(content), False
        return [*map(self.escaper.split_at_sentinels, self._render_segments(escaped))], True

    def convert_content(self, content: Content, is_last_chunk: bool) -> Content:
        """Apply `train_after`, and convert a pair to a chat if `renders_pairs_as_chats` is set."""
        if marker := self.source.train_after:
            return self._split_after_marker(content, marker)
        if isinstance(content, PromptCompletion):
            if content.is_formatted or not self.vocabulary.renders_pairs_as_chats:
                if content.system:
                    raise RowError(
                        "Its system prompt needs a template: set --chat-template chatml."
                    )
                return replace(content, completion=self._remove_end_token(content.completion))
            content = convert_to_chat(content)
        if isinstance(content, Chat):
            messages = [
                message | {"content": self._remove_end_token(message["content"])}
                if message["role"] == "assistant"
                else message
                for message in content.messages
            ]
            if self.recipe.system and not (messages and messages[0]["role"] == "system"):
                messages.insert(0, {"role": "system", "content": self.recipe.system})
            return Chat(messages, content.tools, content.variables)
        if isinstance(content, str) and is_last_chunk:
            return self._remove_end_token(content)
        return content

    def _split_after_marker(self, content: Content, marker: str) -> PromptCompletion:
        if not isinstance(content, PromptCompletion | str):
            raise RowError("train_after is for text, and this row is a chat or pre-tokenized.")
        text = content if isinstance(content, str) else content.prompt + content.completion
        prompt, separator, completion = text.rpartition(marker)
        if not separator:
            raise RowError(f"The marker {marker!r} is not in the text.")
        completion = self._remove_end_token(completion)
        return PromptCompletion(prompt + marker, completion, is_formatted=True)

    def _remove_end_token(self, text: str) -> str:
        """Strip trailing end tokens from `text`, since exactly one is appended later."""
        for end_token in self.end_tokens:
            while end_token in text and text.rstrip().endswith(end_token):
                text = text.rstrip().removesuffix(end_token)
        return text

    def _render_segments(self, content: Content) -> list[list[Segment]]:
        if isinstance(content, Pretokenized):
            return []
        if self.is_encoder_decoder and not isinstance(content, PromptCompletion):
            raise RowError("An encoder-decoder model needs a prompt and a completion.")
        if isinstance(content, str):
            segment_lists = [[Segment(content, True)]]
        elif isinstance(content, PromptCompletion):
            if not content.completion.strip():
                return []
            prompt, completion = Segment(content.prompt, False), Segment(content.completion, True)
            if self.is_encoder_decoder:
                segment_lists = [[prompt], [completion]]
            else:
                segment_lists = [[prompt, completion]]
        else:
            template = self.vocabulary.tool_template if content.tools else self.vocabulary.template
            if not template:
                raise RowError("It is a chat, unlike the first row. Set --chat-template chatml.")
            segment_lists = render_chat_segments(content, template)
        try:
            for segments in segment_lists:
                for text, _ in segments:
                    if not text.isascii():
                        text.encode()
        except UnicodeEncodeError:
            raise RowError("It has invalid Unicode (a lone surrogate such as \\ud83d).") from None
        return segment_lists

    def _escape_control_tokens(self, content: Content) -> Content | None:
        """Return None if there is nothing to escape.

        Raw text and a prompt without a chat template contain control tokens on purpose.
        """
        if isinstance(content, Chat):
            return self.escaper.escape_chat(content)
        if isinstance(content, PromptCompletion) and not content.is_formatted:
            completion = self.escaper.escape_value(content.completion)
            if completion != content.completion:
                return replace(content, completion=completion)
        return None


def convert_to_chat(pair: PromptCompletion) -> Chat:
    messages = [{"role": "system", "content": pair.system}] if pair.system else []
    messages.append({"role": "user", "content": pair.prompt})
    messages.append({"role": "assistant", "content": pair.completion})
    return Chat(messages, None, pair.variables)
