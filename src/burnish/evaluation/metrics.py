"""Metrics that compare generated completions with reference texts."""

import json
import re
from collections.abc import Sequence
from statistics import fmean

from rouge_score import rouge_scorer

from burnish.inference.hf_generator import Completion
from burnish.utils.errors import UserError

_ROUGE_TYPES = ["rouge1", "rouge2", "rougeL"]
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese.


class _UnicodeWordTokenizer:
    """Equals rouge-score's tokenizer on ASCII text, but does not drop non-ASCII letters."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(rf"[{_UNSPACED_SCRIPTS}]|[^\W_{_UNSPACED_SCRIPTS}]+", text.lower())


def compile_pattern(pattern: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(pattern) if pattern else None
    except re.error as error:
        raise UserError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None


def extract_match(text: str, pattern: re.Pattern[str] | None) -> str | None:
    """Return the last non-empty match of `pattern`, or of its first group if it has groups."""
    if not pattern:
        return text.strip()
    group_index = 1 if pattern.groups else 0
    matches = [(match[group_index] or "").strip() for match in pattern.finditer(text)]
    return next(filter(None, reversed(matches)), None)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # `int` rejects NaN and Infinity.
    except (ValueError, RecursionError):
        return False
    return True


def compute_metrics(
    completions: Sequence[Completion],
    reference_texts: Sequence[str],
    pattern: re.Pattern[str] | None,
) -> dict[str, float]:
    """Each metric is a fraction from 0 to 1. ROUGE is the mean F-measure, without stemming."""
    scorer = rouge_scorer.RougeScorer(_ROUGE_TYPES, tokenizer=_UnicodeWordTokenizer())
    pairs = [*zip((completion.text for completion in completions), reference_texts, strict=True)]
    rouge_scores = [scorer.score(reference_text, text) for text, reference_text in pairs]
    matches = [
        (extract_match(text, pattern), extract_match(reference_text, pattern))
        for text, reference_text in pairs
    ]
    return {
        "exact_match": fmean(
            actual is not None and actual == expected for actual, expected in matches
        ),
        **{name: fmean(scores[name].fmeasure for scores in rouge_scores) for name in _ROUGE_TYPES},
        "valid_json": fmean(_is_json(text) for text, _ in pairs),
        "stopped": fmean(completion.has_stop_token for completion in completions),
    }
