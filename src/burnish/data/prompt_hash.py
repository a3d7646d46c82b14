"""Hash a row's prompt, so that rows with equal prompts are held out together."""

import json

from burnish.data.content import Chat, Content, Pretokenized, PromptCompletion
from burnish.data.packing import IGNORE_INDEX
from burnish.data.store import hash_bytes


def hash_prompt(content: Content, train_after: str | None) -> int | None:
    """Hash the content before the last answer, independently of tokenizer and chat template."""
    prompt: list[object]
    if isinstance(content, Pretokenized):
        labels = content.labels or content.input_ids
        start = next((index for index, label in enumerate(labels) if label != IGNORE_INDEX), 0)
        prompt = content.input_ids[:start] or content.input_ids
    elif isinstance(content, Chat):
        roles = [message["role"] for message in content.messages]
        end = max((index for index, role in enumerate(roles) if role == "assistant"), default=0)
        prompt = [message["content"] or "" for message in content.messages[:end]]
    elif train_after:
        text = content if isinstance(content, str) else content.prompt + content.completion
        prompt = [text.rpartition(train_after)[0]]
    elif isinstance(content, PromptCompletion):
        prompt = [content.system, content.prompt]
    else:
        return None
    parts = [part.strip() if isinstance(part, str) else part for part in prompt if part != ""]
    return hash_bytes(json.dumps(parts).encode())
