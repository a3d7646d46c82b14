"""Test every chat template in the installed TRL. `pytest -s` prints the pass counts."""

import re
from collections import Counter
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import pytest
import transformers
from tiny import create_chat

from burnish.data.chat_template import ChatTemplate
from burnish.data.content import Chat
from burnish.data.diagnostics import RowError
from burnish.data.messages import read_messages
from burnish.data.tool_formats import read_tools
from burnish.data.turns import render_chat_segments

TEMPLATE_PATHS = sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"name": "weather", "description": "UNSAID0 tool", "parameters": PARAMETERS}]
CALL = {"function": {"name": "weather", "arguments": '{"city": "SAID1"}'}}
# SAID1 and SAID2 mark assistant content; UNSAID marks the content of all other roles.
TWO_TURNS = create_chat("UNSAID1", "SAID1", "UNSAID2", "SAID2")
CHATS = {
    "single": create_chat("UNSAID1", "SAID1"),
    "multi": TWO_TURNS,
    "system": {"messages": [{"role": "system", "content": "UNSAID0"}, *TWO_TURNS["messages"]]},
    "tools": {
        "tools": TOOLS,
        "messages": [
            {"role": "user", "content": "UNSAID1"},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "content": "UNSAID2"},
            {"role": "assistant", "content": "SAID2"},
        ],
    },
}
MARKER_PATTERNS = {
    "tools": "UNSAID0",
    "tool_calls": r"\bSAID1",
    "tool messages": "UNSAID2",
    "system messages": "UNSAID0",
}


@pytest.fixture(scope="module")
def apply_chat_template(llama2_model):
    return transformers.AutoTokenizer.from_pretrained(llama2_model).apply_chat_template


def load_template(name, **variables):
    source = next(file for file in TEMPLATE_PATHS if file.stem == name).read_text()
    return ChatTemplate(source, SPECIAL_TOKENS | variables)


def iterate_trained_turns(examples):
    """Yield (context, answer) for each trained segment; context is the text before it."""
    for segments in examples:
        for index, (text, is_trained) in enumerate(segments):
            if is_trained:
                yield "".join(context_text for context_text, _ in segments[:index]), text


def check_loss_mask(source, row, apply_chat_template):
    """Return True if `row` is masked correctly, False if it is rejected for a valid reason."""
    chat = Chat(read_messages(row["messages"], "messages"), read_tools(row.get("tools")))
    template = ChatTemplate(source, SPECIAL_TOKENS)
    messages = template.dialect.add_system_message(chat.messages, chat.tools)
    formatted_messages = template.dialect.format_messages(messages, chat.tools)
    answer_indices = [
        index for index, message in enumerate(formatted_messages) if message["role"] == "assistant"
    ]

    def render_expected(message_count, add_generation_prompt):
        options = {
            "chat_template": source,
            "tokenize": False,
            "add_generation_prompt": add_generation_prompt,
        }
        return apply_chat_template(formatted_messages[:message_count], chat.tools, **options)

    try:
        turns = [*iterate_trained_turns(render_chat_segments(chat, template))]
    except RowError as error:
        if drop_match := re.search(r"drops ([\w ]+)", str(error)):
            message_count = {"tools": 1, "tool_calls": 2}.get(drop_match[1], answer_indices[-1])
            assert not re.search(
                MARKER_PATTERNS[drop_match[1]], render_expected(message_count, message_count != 2)
            ), error
        else:
            with pytest.raises(Exception) as error_info:
                for index in answer_indices:
                    render_expected(index, True)
                    render_expected(index + 1, False)
            assert str(error_info.value).splitlines()[0][:100] in str(error)
        return False

    assert len(turns) == len(answer_indices)
    for turn_number, (index, (context, answer)) in enumerate(
        zip(answer_indices, turns, strict=True), 1
    ):
        assert context == render_expected(index, True)
        assert re.findall(r"\w*SAID\d", answer) == [f"SAID{turn_number}"]
        assert not re.search(r"None|\\\"|\{'city", answer)
        assert not re.search(r"(?i)SAID\d[\s\S]*([^/]assistant|start_header)", answer), (
            "the next header is trained"
        )
        assert re.search(r"(>|\])$", answer), "no token ends the turn"
        rendered_answer = answer
        if template.answer_delimiters.omits_stop_token:
            rendered_answer = answer[: answer.rindex("<")]
        if context.rstrip().endswith("<think>"):  # The template may not close the block itself.
            assert answer.count("</think>") == 1
            rendered_answer = rendered_answer.partition("</think>")[2].lstrip("\n")
        _, matched_text, trailing_text = render_expected(index + 1, False).rpartition(
            rendered_answer
        )
        assert matched_text
        assert trailing_text.strip() in ("", template.answer_delimiters.suffix.strip())
    for marker in re.findall(r"UNSAID\d", str(row)):
        assert any(marker in context for context, _ in turns)
    return True


def test_every_template_is_masked_correctly_or_rejected(apply_chat_template):
    assert len(TEMPLATE_PATHS) > 100
    pass_counts, failures = Counter(), []
    for file in TEMPLATE_PATHS:
        for chat_name, row in CHATS.items():
            try:
                pass_counts[chat_name] += int(
                    check_loss_mask(file.read_text(), row, apply_chat_template)
                )
            except (AssertionError, pytest.fail.Exception) as error:
                failures.append(f"{file.name}, {chat_name}: {str(error)[:300]}")
    print(f"Templates that pass, of {len(TEMPLATE_PATHS)}: {dict(pass_counts)}")
    assert not failures, "\n".join(failures)
    assert pass_counts["tools"] >= 0.7 * len(TEMPLATE_PATHS)
    assert min(pass_counts["single"], pass_counts["multi"]) >= 0.95 * len(TEMPLATE_PATHS)


def test_rewritten_turn_is_trained_with_its_inference_context():
    template = load_template("qwen3")
    row = create_chat(
        "one", "<think>\nfirst\n</think>\n\nA", "two", "<think>\nsecond\n</think>\n\nB"
    )
    first_turn, second_turn = iterate_trained_turns(
        render_chat_segments(Chat(row["messages"]), template)
    )
    assert first_turn[1] == "<think>\nfirst\n</think>\n\nA<|im_end|>"
    assert second_turn[1] == "<think>\nsecond\n</think>\n\nB<|im_end|>"
    assert "assistant\nA<|im_end|>" in second_turn[0]
    assert "first" not in second_turn[0]


def test_templates_render_both_tool_calls_or_are_rejected():
    calls = [{"name": name, "arguments": {"x": f"SAID{name}"}} for name in "fg"]
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]
    chat, accepted_count = Chat(read_messages(messages, "messages")), 0
    for file in TEMPLATE_PATHS:
        with suppress(RowError):
            ((_, answer),) = iterate_trained_turns(
                render_chat_segments(chat, ChatTemplate(file.read_text(), SPECIAL_TOKENS))
            )
            assert re.findall(r"SAID\w", answer) == ["SAIDf", "SAIDg"], file.name
            accepted_count += 1
    assert accepted_count > 100


def test_reasoning_in_any_format_is_trained_once_or_rejected():
    answers = [
        {"content": "<think>\nREASON\n</think>\n\nANSWER"},
        {"content": "<think>REASON</think>ANSWER"},
        {"content": "ANSWER", "reasoning_content": "REASON"},
        {"content": "ANSWER"},
    ]
    accepted_count = 0
    for file in TEMPLATE_PATHS:
        template, turns = ChatTemplate(file.read_text(), SPECIAL_TOKENS), []
        for answer in answers:
            messages = [{"role": "user", "content": "q"}, {"role": "assistant", **answer}]
            try:
                ((prompt, trained_text),) = iterate_trained_turns(
                    render_chat_segments(Chat(read_messages(messages, "")), template)
                )
            except RowError as error:
                assert re.search("drops reasoning_content|reasoning off|rewrites", str(error)), (
                    file.name
                )
                turns.append(None)
                continue
            turns.append(turn := prompt.rpartition("q")[2][-30:] + trained_text)
            assert trained_text.count("REASON") == ("REASON" in str(answer)), file.name
            assert turn.count("<think>") <= turn.count("</think>") <= 1, (file.name, turn)
        assert turns[2] in (None, turns[0]), file.name
        if turns[0] is not None:
            accepted_count += 1
    assert accepted_count >= 0.9 * len(TEMPLATE_PATHS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "smollm3",
            '<tool_call>\n{"name": "weather", "arguments": {"city": "SAID1"}}\n</tool_call>',
        ),
        ("lfm2", '<|tool_call_start|>[weather(city="SAID1")]<|tool_call_end|>'),
        ("olmo3_think", '<function_calls>weather(city="SAID1")</function_calls>'),
        ("mistral_nemo", '"id": "call00001"'),
    ],
)
def test_tool_calls_use_template_syntax(name, expected):
    question, call, result, answer = CHATS["tools"]["messages"]
    call = call | {"tool_calls": [CALL | {"id": "call_from_openai"}]}
    messages = [question, call, result | {"tool_call_id": "call_from_openai"}, answer]
    chat = Chat(read_messages(messages, "messages"), read_tools(TOOLS))
    first_turn, second_turn = iterate_trained_turns(render_chat_segments(chat, load_template(name)))
    assert expected in first_turn[1]
    assert "UNSAID0" in first_turn[0] and "UNSAID2" in second_turn[0]


def test_row_template_variables_override_recipe_variables(apply_chat_template):
    messages = create_chat("a", "b")["messages"]
    template = load_template("smollm3", enable_thinking=False)
    for variables, is_thinking in (({}, False), ({"enable_thinking": True}, True)):
        (segments,) = render_chat_segments(Chat(messages, None, variables), template)
        options = {"chat_template": template.source, "enable_thinking": is_thinking}
        assert "".join(text for text, _ in segments) == apply_chat_template(
            messages, tokenize=False, **options
        )
