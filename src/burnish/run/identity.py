"""The settings and digests that identify a run, and which of them may change on a resume."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.recipe import RUNTIME_KEYS, Recipe, flatten_keys
from burnish.utils.errors import UserError

LENGTH_KEYS = {"steps", "epochs", "endless"}
READER_CHANGED_HINT = (
    "That run was begun by Burnish 0.3.0 or earlier, which read some data formats differently (see "
    "the changelog). If the data is unchanged, finish the run with that version."
)
_STREAM_DIGESTS = {"streams", "streamed_files"}
_DIGEST_CHANGE_MESSAGES = {
    "data": "the data, its template or function, or the tokenizer has changed",
    "config": "the base model's config.json has changed",
    "adapter": "the adapter that the run continues has changed (if the earlier one is in a "
    "previous-N/ directory, name that)",
    "teacher": "the teacher's weights have changed",
    "reference": "the reference model's weights have changed",
    "evaluation": "the evaluation data has changed",
    **dict.fromkeys(
        _STREAM_DIGESTS,
        "a streamed file has changed (if only rows that the run has yet to read did, "
        "`--resume last` continues)",
    ),
    **dict.fromkeys(
        ["model", "weights"],
        "the base model's weights have changed "
        "(if the earlier ones are in another directory, such as a "
        "run's previous-N/model, name that as model)",
    ),
}


@dataclass(frozen=True)
class RunIdentity:
    recipe: Recipe
    digests: dict[str, str]
    step_count: int | None
    derived_keys: list[str]  # The unset settings that were derived from the run's length.
    requested_revision: str | None = None  # `recipe.revision` is the commit it resolved to.

    def to_json(self) -> dict[str, Any]:
        return {
            "digests": self.digests,
            "steps": self.step_count,
            "derived": self.derived_keys,
            "defaults_version": self.recipe.defaults_version,
            "requested_revision": self.requested_revision,
            "frozen_revision": self.recipe.frozen_revision,
        }

    @staticmethod
    def from_json(recipe: Recipe, state: dict[str, Any]) -> "RunIdentity":
        return RunIdentity(recipe, state["digests"], state.get("steps"), state.get("derived", []))

    def describe_differences(self, other: "RunIdentity") -> dict[str, str]:
        old, new = flatten_keys(self.recipe.to_dict()), flatten_keys(other.recipe.to_dict())
        if new["precision"] == "auto":
            del new["precision"]
        is_local = Path(other.recipe.model).is_dir() and not other.recipe.scratch
        if is_local and self.digests.get("weights") == other.digests.get("weights"):
            del new["model"]  # The same weights at another path.
        if new["tokenizer"] == new["adapter"] and old["tokenizer"] == old["adapter"]:
            del new["tokenizer"]
        for key in ("adapter", "teacher", "reference"):
            if key in self.digests and self.digests[key] == other.digests.get(key):
                del new[key]
        for key in ("revision", "template_date"):
            if None in (old[key], new[key]):  # Not stored up to 0.3.0, or without an effect.
                del new[key]
        differences = {
            key: f"{key} was {old[key]}, now {new[key]}" for key in new if old[key] != new[key]
        }
        for key in {*self.derived_keys} & {*other.derived_keys}:
            differences.pop(key, None)
        return differences

    def is_no_longer_than(self, new: "RunIdentity", completed_steps: int) -> bool:
        """If this run's `step_count` is unknown, `completed_steps` is used as its length."""
        if new.step_count:
            return new.step_count >= (self.step_count or completed_steps)
        return new.recipe.endless or (new.recipe.epochs or 0) > (self.recipe.epochs or math.inf)

    def require_same(
        self, new: "RunIdentity", ignored_keys: set[str], error_prefix: str, hint: str
    ) -> None:
        """Raise `UserError` if `new` differs in a digest, or in a setting that may not change."""
        changes = [
            description
            for key, description in self.describe_differences(new).items()
            if key.partition(".")[0] not in RUNTIME_KEYS | ignored_keys
        ]
        digest_keys = self.digests.keys() & new.digests.keys()
        if new.recipe.resume:  # Then only the current shuffle buffers are compared, at startup.
            digest_keys -= _STREAM_DIGESTS
        digest_changes = (
            _DIGEST_CHANGE_MESSAGES[key]
            for key in sorted(digest_keys)
            if new.digests[key] != self.digests[key]
        )
        if changes := changes or [*dict.fromkeys(digest_changes)]:
            if self.recipe.defaults_version == 1 and _DIGEST_CHANGE_MESSAGES["data"] in changes:
                hint = f"{READER_CHANGED_HINT} {hint}"
            raise UserError(f"{error_prefix}: {'; '.join(changes)}. {hint}")
