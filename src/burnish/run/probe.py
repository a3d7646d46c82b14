"""A checkpoint's loss on a few short sequences, which a resume or an export has to reproduce.

The sequences are training rows, so they are stored in the run's notes/ and not in the checkpoint,
which may be shared. A checkpoint that is used without its run is checked on a fixed text instead.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.data.sample import TokenSequence
from burnish.run.checkpoint import Checkpoint
from burnish.run.directory import Run

_FIXED_TEXT = "Water boils at a lower temperature on a mountain, so food cooks more slowly there."


@dataclass(frozen=True)
class Probe:
    sequences: list[TokenSequence]
    loss: float
    is_training_data: bool
    loss_change: float | None = None  # The mean absolute change of the token losses since step 0.


def create_fixed_sequence(tokenizer: Any) -> TokenSequence:
    token_ids = np.array(tokenizer.encode(_FIXED_TEXT)[:24], np.int32)
    return TokenSequence(token_ids, np.arange(len(token_ids)) >= len(token_ids) // 3)


def write_probe_sequences(run: Run, sequences: Sequence[TokenSequence]) -> None:
    run.write_note("sample", _serialize_sequences(sequences))


def serialize_probes(sample_probe: Probe, fixed_text_probe: Probe) -> dict[str, Any]:
    return {
        "sample_digest": _hash_text(json.dumps(_serialize_sequences(sample_probe.sequences))),
        "loss": sample_probe.loss,
        "loss_change": sample_probe.loss_change,
        "fixed_text": _serialize_sequences(fixed_text_probe.sequences),
        "fixed_text_loss": fixed_text_probe.loss,
    }


def read_probe(checkpoint: Checkpoint) -> Probe:
    probe = checkpoint.state["probe"]
    if "examples" in probe:  # Checkpoint format 1.
        return Probe(_parse_sequences(probe["examples"]), probe["loss"], True)
    path = Run(checkpoint.path.resolve().parent.parent).find_path("notes/sample.json")
    text = path.read_text(errors="replace") if path else ""
    if _hash_text(text) == probe["sample_digest"]:
        return Probe(_parse_sequences(json.loads(text)), probe["loss"], True, probe["loss_change"])
    return Probe(_parse_sequences(probe["fixed_text"]), probe["fixed_text_loss"], False)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _serialize_sequences(sequences: Sequence[TokenSequence]) -> list[Any]:
    return [[sequence.token_ids.tolist(), sequence.loss_mask.tolist()] for sequence in sequences]


def _parse_sequences(serialized: list[Any]) -> list[TokenSequence]:
    return [
        TokenSequence(np.array(token_ids, np.int32), np.array(loss_mask))
        for token_ids, loss_mask in serialized
    ]
