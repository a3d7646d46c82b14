"""The options of the commands that take a trained model. Each is a flag and a keyword."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from burnish.recipe.settings import ExportSettings, Recipe
from burnish.recipe.values import ByteSizeText, Count, Name, Settings

KQuant = Literal[
    "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"
]
K_QUANTS: tuple[str, ...] = get_args(KQuant)


class ExportOptions(Settings):
    format: Literal["hf", "gguf"] = "hf"
    """A directory for transformers, or one file for llama.cpp and Ollama."""
    to: Name | None = None
    """A new directory, or a .gguf file. Default: in the run's exports/."""
    checkpoint: Name | None = None
    """A step, best or last. Default: last."""
    merge: bool | None = None
    """Merge the adapter into the model; false saves it alone. Default: as in the run."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "q8_0", KQuant] | None = None
    """q8_0 and K-quants are for gguf; K-quants need llama-quantize. Default: as in the run."""
    shard_size: ByteSizeText | None = None
    """The maximum size of each weight file. Default: as in the run."""
    original: bool = False
    """Merge into the unquantized base weights, and report the difference."""
    push: Name | None = None
    """A Hub repo, as USER/NAME, to upload to. Without --to, no local copy is kept."""
    public: bool = False
    """Make the repo public, if push creates it."""
    trust_remote_code: bool = False
    """Run custom code from the model's repo."""

    @model_validator(mode="before")
    @classmethod
    def _infer_format(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {"format": "gguf"} | keys if str(keys.get("to")).endswith(".gguf") else keys

    @field_validator("precision", mode="before")
    @classmethod
    def _lower_precision(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value  # llama.cpp writes Q4_K_M.

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        format_precisions = ("q8_0", *K_QUANTS) if self.format == "gguf" else ("fp16",)
        precisions = ("auto", "fp32", "bf16", *format_precisions)
        if self.precision not in (None, *precisions):
            message = f"{self.format} is saved in {', '.join(precisions)}"
            if self.format == "hf":
                message += f"; {self.precision} needs format gguf"
            raise ValueError(message)
        if self.merge is False and (self.format == "gguf" or self.precision or self.original):
            raise ValueError("an adapter alone is saved as it was trained: for peft, in fp32")
        return self

    @property
    def changes_weight_files(self) -> bool:
        return bool(self.precision or self.shard_size or self.merge is False)

    def get_export_settings(self, recipe: Recipe | None) -> ExportSettings:
        defaults = recipe or ExportSettings()
        is_gguf = self.format == "gguf"
        should_merge = defaults.merge or is_gguf or bool(self.precision) or self.original
        return ExportSettings.model_construct(
            merge=should_merge if self.merge is None else self.merge,
            save_precision="fp32" if is_gguf else self.precision or defaults.save_precision,
            shard_size=self.shard_size or defaults.shard_size,
            push=self.push,
            public=self.public,
        )


class EvalOptions(Settings):
    generate: bool = False
    """Also generate answers, with the base model too, and score them."""
    pattern: str | None = None
    """Exact match compares only the last match of this regular expression, or its first group."""
    max_new_tokens: Count = 256
    """The maximum number of tokens to generate for each answer."""
    limit: Count | None = None
    """The maximum number of examples to evaluate, taken from the start."""
    by_position: bool = False
    """Also show the loss by position."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.pattern and not self.generate:
            raise ValueError("pattern needs generate")
        return self


class ChatOptions(Settings):
    prompt: str | None = None
    """Answer this prompt and exit. Default: answer each line of standard input."""
    max_new_tokens: Count = 512
    """The maximum number of tokens to generate for each answer."""
    temperature: Annotated[float, Field(ge=0)] = 0
    """Sample with this temperature; 0 is greedy."""


# The recipe's keys that these commands also accept.
CHAT_KEYS = ["system", "template_variables", "precision", "device", "trust_remote_code", "revision"]
EVAL_KEYS = [
    *("data", "text", "prompt", "completion", "messages", "train_after", "function", "tokenizer"),
    *("chat_template", "train_on", "join", "max_length", "overflow", "context", "rope"),
    *("rejected", "objective", "beta", "gamma", "desirable_weight", "undesirable_weight"),
    *("reference", "teacher", "teacher_quantize", "compile", "memory", *CHAT_KEYS),
]
