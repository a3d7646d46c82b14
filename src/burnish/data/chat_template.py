"""Render a chat template, and infer its behavior by rendering small probe chats."""

import datetime
import json
import re
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from burnish.data.columns import to_json
from burnish.data.content import Message
from burnish.data.diagnostics import RowError
from burnish.data.records import get_common_prefix_length
from burnish.data.template_dialect import TOOL_CONVENTIONS, TemplateDialect
from burnish.utils.errors import UserError, summarize_error

TEMPLATE_HINT = "The built-in template keeps everything: set --chat-template chatml."
_TAG_PATTERN = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")

# Probe chats are built from these. Their "zq7" strings are unlikely to occur in a template.
PROBE_TEXT = "Zq7probe"
_QUESTION = {"role": "user", "content": "Zq7ask"}
_ANSWER = {"role": "assistant", "content": PROBE_TEXT}
_CALL = {"type": "function", "function": {"name": "zq7call", "arguments": {"zq7key": "zq7value"}}}
PROBE_CALL_MESSAGE: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Zq7result"}
_PARAMETERS = {"type": "object", "properties": {"zq7key": {"type": "string", "description": "K."}}}
_TOOL = {"name": "zq7tool", "description": "T.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]


class AnswerDelimiters(NamedTuple):
    """The text that a template renders around an assistant message's content."""

    prefix: str  # Between the generation prompt and the content. The model generates it.
    suffix: str  # After the last turn's `stop_token`. The model never generates it.
    stop_token: str  # The token that ends a turn.
    omits_stop_token: bool  # The template renders `stop_token` with the next turn, or never.


class ChatTemplate:
    def __init__(
        self, source: str, variables: dict[str, Any], date: datetime.date | None = None
    ) -> None:
        """`variables` includes the special tokens. `date` overrides the current date."""
        try:
            self._compiled = _compile_jinja_template(source)  # As `apply_chat_template` does.
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template, line {error.lineno}: {error.message}") from None
        self.source, self._variables, self._date = source, variables, date or datetime.date.today()
        defaults = {"tools": None, "documents": None, "strftime_now": self._date.strftime}
        self._globals = {**self._compiled.globals, **defaults, **variables}
        self._get_derived_template = lru_cache(64)(self._create_derived_template)

    @property
    def renders_date(self) -> bool:
        return "strftime_now" in self.source

    def with_variables(self, variables: dict[str, Any]) -> "ChatTemplate":
        """Return a template that is probed separately, as `variables` can change its behavior."""
        if not variables:
            return self
        return self._get_derived_template(to_json(variables, sort_keys=True))

    def _create_derived_template(self, variables_json: str) -> "ChatTemplate":
        return ChatTemplate(self.source, self._variables | json.loads(variables_json), self._date)

    def render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        """`messages` must be in the template's dialect. `prompt` is `add_generation_prompt`."""
        try:
            variables = self._globals | {"messages": messages, "add_generation_prompt": prompt}
            if tools:
                variables["tools"] = tools
            # Jinja's `render` merges the globals on every call, which adds a third to the time.
            context = self._compiled.new_context(variables, shared=True)
            return "".join(self._compiled.root_render_func(context))
        except Exception as error:  # A template can raise any Python exception.
            raise RowError(
                f"The chat template raised an error: {summarize_error(error)} {TEMPLATE_HINT}"
            ) from None

    def _try_render(
        self, dialect: TemplateDialect, *messages: Message, tools: Any = None, prompt: bool = False
    ) -> str:
        """Render `messages` in `dialect`, or return "" if the template raises an error."""
        try:
            chat = dialect.add_system_message([*messages], tools)
            return self.render(dialect.format_messages(chat, tools), tools, prompt)
        except RowError:
            return ""

    def _needs_content_parts(self) -> bool:
        text = self._try_render(TemplateDialect(), _QUESTION, _ANSWER)
        if PROBE_TEXT in text and _QUESTION["content"] in text:
            return False
        dialect = TemplateDialect(needs_content_parts=True)
        return PROBE_TEXT in self._try_render(dialect, _QUESTION, _ANSWER)

    @cached_property
    def dialect(self) -> TemplateDialect:
        """The first dialect in which the template renders a tool call and its result intact."""
        base = TemplateDialect(needs_content_parts=self._needs_content_parts())
        dialects = [
            TemplateDialect(call_ids, null_content, string_arguments, base.needs_content_parts)
            for call_ids, null_content, string_arguments in product([False, True], repeat=3)
        ]
        fallbacks = [
            base._replace(convention=convention)
            for convention in TOOL_CONVENTIONS
            if re.search(convention.source_pattern, self.source)
        ]
        chat = _QUESTION, PROBE_CALL_MESSAGE, _RESULT, _ANSWER
        expected_texts = "zq7call", "zq7value", "Zq7result"
        long_id_call = PROBE_CALL_MESSAGE | {"tool_calls": [_CALL | {"id": "call_with_long_id"}]}
        for dialect in dialects + fallbacks:
            text = self._try_render(dialect, *chat, tools=_TOOLS)
            # The arguments are malformed if they are a Python repr or double-encoded JSON.
            is_malformed = re.search(r"\{'zq7key|\\\"zq7key", text.partition("Zq7ask")[2])
            if all(expected in text for expected in expected_texts) and not is_malformed:
                long_id_text = self._try_render(dialect, _QUESTION, long_id_call, tools=_TOOLS)
                return dialect._replace(needs_short_ids=dialect.needs_call_ids and not long_id_text)
        return fallbacks[0] if fallbacks else base

    def render_probe(self, *messages: Message, prompt: bool = False) -> str:
        """Render a question and `messages`. Return the text after the question, or "" on error."""
        text = self._try_render(self.dialect, _QUESTION, *messages, prompt=prompt)
        return text.partition(_QUESTION["content"])[2]

    @cached_property
    def delimiter_text(self) -> str:
        """The text that the template renders around system, user and assistant messages."""
        system = {"role": "system", "content": PROBE_TEXT}
        chats = [_QUESTION, _ANSWER], [_QUESTION, _ANSWER, _QUESTION], [system, _QUESTION]
        return "".join(
            self._try_render(self.dialect, *chat, prompt=chat[-1] != _ANSWER) for chat in chats
        )

    @cached_property
    def renders_tools(self) -> bool:
        return "zq7tool" in self._try_render(self.dialect, _QUESTION, tools=_TOOLS, prompt=True)

    @cached_property
    def rendered_call_count(self) -> int:
        """How many of a message's two tool calls the template renders."""
        function = {"name": "zq7other", "arguments": {"zq7key": "zq7else"}}
        message = PROBE_CALL_MESSAGE | {"tool_calls": [_CALL, _CALL | {"function": function}]}
        text = self._try_render(self.dialect, _QUESTION, message, tools=_TOOLS)
        if not text:  # The template drops no call silently: it raises an error for such a row.
            return 2
        return sum(argument in text for argument in ("zq7value", "zq7else"))

    @cached_property
    def answer_delimiters(self) -> AnswerDelimiters:
        dialect = self.dialect
        prompt = self.render(dialect.format_messages([_QUESTION]), None, prompt=True)
        answered_text = self.render(dialect.format_messages([_QUESTION, _ANSWER]), None)
        head, answer, tail = answered_text.partition(PROBE_TEXT)
        if not answer:
            raise RowError(f"The chat template drops the assistant's answer. {TEMPLATE_HINT}")
        prefix = head[len(_find_common_prefix(prompt, head)) :]
        # `tail` follows the answer at the end of a chat, `continued_tail` before another question.
        continued_text = self._try_render(dialect, _QUESTION, _ANSWER, _QUESTION, prompt=True)
        continued_tail = continued_text.partition(PROBE_TEXT)[2]
        turn_end = (_find_common_prefix(tail, continued_tail).rstrip() or tail).rstrip()
        is_prompt_unconditional = prompt == self._try_render(dialect, _QUESTION)
        if is_prompt_unconditional and (first_tag := _TAG_PATTERN.search(turn_end)):
            turn_end = turn_end[: first_tag.end()]  # The remainder starts the next turn.
        eos_token = self._variables["eos_token"]
        if eos_token in turn_end:
            turn_end = turn_end[: turn_end.index(eos_token) + len(eos_token)]
        elif not _TAG_PATTERN.search(turn_end) and eos_token in tail:
            turn_end = tail[: tail.index(eos_token) + len(eos_token)]
        if turn_end.endswith(eos_token):
            stop_token = eos_token
        else:
            tags = _TAG_PATTERN.findall(turn_end)
            stop_token = tags[-1] if tags else ""
        if stop_token:
            suffix = tail[turn_end.rindex(stop_token) + len(stop_token) :]
            return AnswerDelimiters(prefix, suffix, stop_token, omits_stop_token=False)
        if next_tag := _TAG_PATTERN.match(continued_tail[len(tail) :]):
            return AnswerDelimiters(prefix, "", next_tag[0], omits_stop_token=True)
        return AnswerDelimiters(prefix, tail, eos_token, omits_stop_token=True)

    @cached_property
    def call_stop_token(self) -> str:
        """The token that ends a tool call, for a template that renders it with the next turn."""
        chat = _QUESTION, PROBE_CALL_MESSAGE
        call_text = self._try_render(self.dialect, *chat, tools=_TOOLS)
        continued_text = self._try_render(self.dialect, *chat, _RESULT, tools=_TOOLS, prompt=True)
        next_tag = _TAG_PATTERN.match(continued_text, len(call_text))
        if next_tag and continued_text.startswith(call_text):
            return next_tag[0]
        return self.answer_delimiters.stop_token


def _find_common_prefix(left: str, right: str) -> str:
    """Return the longest common prefix that does not end inside a tag."""
    length = get_common_prefix_length(left, right)
    for text in (left, right):
        for tag in _TAG_PATTERN.finditer(text):
            if tag.start() < length < tag.end():
                length = tag.start()
    return left[:length]
