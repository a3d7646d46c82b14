"""Ollama's Modelfile. Its Go template is inferred from the output of the model's chat template."""

import re
from pathlib import Path
from typing import NamedTuple

from burnish.data.chat_template import PROBE_TEXT, ChatTemplate
from burnish.data.diagnostics import RowError
from burnish.exporting.gguf_vocabulary import GgufVocabulary
from burnish.utils import terminal
from burnish.utils.errors import UserError


class _ChatDelimiters(NamedTuple):
    """The text that a chat template puts around the messages."""

    start: str  # Before the first user message, in a chat without a system prompt.
    before_system: str
    after_system: str
    after_user: str
    after_assistant: str
    after_last_user: str


def select_modelfile_path(gguf_path: Path, text: str) -> Path:
    """Return `Modelfile` beside `gguf_path`, or `NAME.Modelfile` if that differs from `text`."""
    default_path, fallback_path = (
        gguf_path.with_name("Modelfile"),
        gguf_path.with_name(f"{gguf_path.name}.Modelfile"),
    )
    for path in (default_path, fallback_path):
        if not path.exists() or (path.is_file() and path.read_bytes() == text.encode()):
            if path == fallback_path:
                terminal.print_warning(
                    f"{default_path} exists already, so this model's is {fallback_path}."
                )
            return path
    raise UserError(
        f"{default_path} and {fallback_path} exist already. Choose another name or directory."
    )


def render_modelfile(gguf_path: Path, vocabulary: GgufVocabulary, system: str | None) -> str:
    lines = [_format_from_line(gguf_path)]
    if vocabulary.template is None:
        if system:
            raise UserError("A system prompt needs a chat template, and this model has none.")
        lines.append('TEMPLATE "{{ .Prompt }}"')
    elif delimiters := _infer_delimiters(vocabulary.template, vocabulary.bos_text):
        if system and not is_quotable(system):  # Unlike a Modelfile, Go's strings have escapes.
            delimiters = delimiters._replace(
                start=delimiters.before_system + system + delimiters.after_system
            )
            system = None
        lines.append(f"TEMPLATE {_quote_text(_render_go_template(delimiters))}")
    else:
        terminal.print_warning(
            "The Modelfile has no TEMPLATE, because this chat template is more than fixed text "
            "around each message. Check the one that Ollama picks: ollama show --template NAME"
        )
    if system:
        lines.append(f"SYSTEM {_quote_text(system)}")
    lines += [f"PARAMETER stop {_quote_text(stop)}" for stop in vocabulary.stop_texts if stop]
    return "\n".join(lines) + "\n"


def add_default_system(jinja_template: str, system: str) -> str:
    """Ollama prefers the GGUF file's template to `TEMPLATE` if it mentions tools or thinking."""
    escaped = system.replace("\\", "\\\\").replace('"', '\\"').replace("\r", "\\r")
    message = '{"role": "system", "content": "' + escaped + '"}'
    return (
        '{%- if messages[0]["role"] != "system" %}'
        + "{%- set messages = ["
        + message
        + "] + messages %}{%- endif %}"
        + jinja_template
    )


def _format_from_line(gguf_path: Path) -> str:
    name = f"./{gguf_path.name}"
    return f"FROM {name if re.fullmatch(r'[A-Za-z0-9./_-]+', name) else _quote_text(name)}"


def is_quotable(text: str) -> bool:
    """Triple quotes can end a value early, and Ollama drops non-printable characters."""
    return '"""' not in text and re.sub(r"[\t\r\n]", "", text).isprintable()


def _quote_text(text: str) -> str:
    if not is_quotable(text):
        raise UserError(
            f"A Modelfile cannot hold {text!r}. Leave out triple quotes and invisible characters."
        )
    return f'"""{text}"""'


def _infer_delimiters(template: ChatTemplate, bos_text: str) -> _ChatDelimiters | None:
    """Return None unless chats of one, two and three user messages have the same delimiters."""

    def render_delimiters(*roles: str) -> list[str]:
        messages = [{"role": role, "content": PROBE_TEXT} for role in roles]
        text = template.render(template.dialect.format_messages(messages), None, prompt=True)
        return text.removeprefix(bos_text).split(PROBE_TEXT)

    try:
        start, after_user, after_assistant, after_last_user = render_delimiters(
            "user", "assistant", "user"
        )
        before_system, after_system, _ = render_delimiters("system", "user")
        for turn_count in range(3):
            roles, inner_delimiters = (
                ["user", "assistant"] * turn_count + ["user"],
                [after_user, after_assistant] * turn_count,
            )
            if render_delimiters(*roles) != [start, *inner_delimiters, after_last_user]:
                return None
            if render_delimiters("system", *roles) != [
                before_system,
                after_system,
                *inner_delimiters,
                after_last_user,
            ]:
                return None
    except (RowError, ValueError):  # The template rejects, drops or repeats a message.
        return None
    return _ChatDelimiters(
        start, before_system, after_system, after_user, after_assistant, after_last_user
    )


def _render_go_template(delimiters: _ChatDelimiters) -> str:
    start, before_system, after_system, after_user, after_assistant, after_last_user = map(
        _format_go_literal, delimiters
    )
    parts = [
        "{{ if .System }}"
        + before_system
        + "{{ .System }}"
        + after_system
        + "{{ else }}"
        + start
        + "{{ end }}",
        "{{- range $at, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $at)) 1 }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        "{{- if $last }}" + after_last_user + "{{ else }}" + after_user + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        "{{- if not $last }}" + after_assistant + "{{ end }}",
        "{{- end }}{{ end }}",
    ]
    return "\n".join(parts)


def _format_go_literal(text: str) -> str:
    """Return a Go template action that prints exactly `text`, with its quotes escaped."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = (
        escapes.get(char, char if char.isprintable() else f"\\U{ord(char):08x}") for char in text
    )
    return '{{ "' + "".join(escaped) + '" }}'
