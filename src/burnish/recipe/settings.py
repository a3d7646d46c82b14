"""A run's settings. Each is declared once, here, and is both a YAML key and a flag."""

import datetime
import hashlib
import io
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML

from burnish.recipe.sources import ReaderSettings, Source, Sources
from burnish.recipe.values import (
    ByteSizeText,
    Count,
    CountOrAll,
    Fraction,
    Interval,
    Name,
    Settings,
    ensure_list,
    is_true,
    split_comma_list,
)

DEFAULTS_VERSION = 3
# Their updates are not elementwise, so they cannot run on FSDP shards.
UNSHARDABLE_OPTIMIZERS = ("muon", "adamw8bit", "lion8bit")
PREFERENCE_OBJECTIVES = ("dpo", "orpo", "simpo", "kto")
# The settings that each objective reads.
OBJECTIVE_KEYS = {
    "sft": (),
    "dpo": ("beta", "reference"),
    "orpo": ("beta",),
    "simpo": ("beta", "gamma"),
    "kto": ("beta", "reference", "desirable_weight", "undesirable_weight"),
    "distill": ("teacher", "teacher_quantize"),
}


class LoraSettings(Settings):
    rank: Count = 16
    """The adapters' rank."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """The adapters' output is scaled by alpha / rank."""
    dropout: Fraction = 0
    """Dropout on the adapters' input, for lora and dora."""
    targets: Annotated[list[Name], BeforeValidator(split_comma_list)] = Field(default_factory=list)
    """The target modules, by name suffix, such as q_proj. Default: linear layers and experts."""


class WandbSettings(Settings):
    project: Name | None = None
    """The W&B project. Default: WANDB_PROJECT, or burnish."""
    entity: Name | None = None
    """The W&B team or user."""
    name: Name | None = None
    """The run's name in W&B. Default: the run directory's name."""


class _RequiredSettings(Settings):
    model: Name
    """A Hub repo ID or a directory. An adapter or a run continues that adapter on its base."""
    data: Sources
    """Files, directories, globs or Hub datasets; each may be a mapping: path, split, weight..."""


class ExportSettings(Settings):
    """The settings of the exported model."""

    merge: bool = True
    """Save model/ with the adapter merged in, as well as adapter/."""
    save_precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The saved model's dtype. auto is the base model's, unless its rounding error is too large."""
    shard_size: ByteSizeText = "2GB"
    """The maximum size of each weight file of the saved model."""
    push: Name | None = None
    """A Hub repo, as USER/NAME, to upload the model to at each checkpoint and at the end."""
    public: bool = False
    """Make the repo public, if push creates it."""


class Recipe(ExportSettings, ReaderSettings, _RequiredSettings):
    eval_data: Sources = Field(default_factory=list)
    """Evaluation data, specified like data; or a fraction of data to hold out, such as 0.05."""
    hold_out: Fraction = Field(0, exclude=True)
    # A run keeps the behavior that it started with; no setting selects it. Version 1 (up to
    # 0.3.0) differs in the held-out rows, in Mistral's tokenizer and chat template, in the stop
    # tokens of tool calls, and in which layers are adapted and quantized. Version 2 leaves
    # fused experts unadapted and unquantized.
    defaults_version: int = Field(DEFAULTS_VERSION, exclude=True)
    revision: Name | None = None
    """A branch, tag or commit of a Hub model. The run stores the commit. Default: main."""
    adapter: Name | None = None
    """An adapter or a run to continue on model, where that is not the base that it names."""
    tokenizer: Name | None = None
    """A Hub repo ID or a directory. Default: the model's."""
    trust_remote_code: bool = False
    """Run custom code from the model's repo."""
    scratch: bool = False
    """Pretrain from random weights, using only the model's configuration."""
    overrides: dict[str, Any] = Field(default_factory=dict, alias="model_config")
    """Fields of the model's configuration to override, such as {hidden_size: 768}."""
    add_tokens: Annotated[list[Name], BeforeValidator(ensure_list)] = Field(default_factory=list)
    """Tokens to add to the tokenizer and train. Those in <> or [] are special; words are not."""
    context: Annotated[int, Field(ge=2)] | None = None
    """Extend the model's context length to this many tokens."""
    rope: Literal["auto", "yarn", "linear", "base", "none"] = "auto"
    """The RoPE scaling for context. auto extends the model's existing scaling, or uses yarn."""
    rope_base: Annotated[float, Field(gt=1)] | None = None
    """RoPE theta, for rope: base. Default: scales the lowest RoPE frequency to fit context."""

    chat_template: Name | None = None
    """chatml, a Jinja file or none. Default: the model's template, else chatml for chats."""
    template_variables: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, such as {enable_thinking: false}."""
    template_date: datetime.date | None = None
    """The date that a chat template prints as today's. Default: the day when the run begins."""
    system: str | None = None
    """A system prompt for chats that have none."""
    train_on: Literal["answers", "all"] = "answers"
    """Which tokens of prompt-completion pairs and chats are trained (the loss mask)."""
    join: bool = False
    """Packing of plain-text documents into full windows. Default: true with context or scratch."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Maximum sequence length in tokens. Default: the model's context; at most 2,048 for text."""
    overflow: Literal["error", "skip", "trim"] = "error"
    """How to handle a pair or chat that is longer than max_length. trim truncates it."""

    objective: Literal["sft", "dpo", "orpo", "simpo", "kto", "distill"] = "sft"
    """The loss: supervised fine-tuning, a preference objective, or distillation from teacher."""
    beta: Annotated[float, Field(gt=0)] = 0.1
    """The scale of a preference objective's rewards; orpo's lambda. Default: 0.1; 2 for simpo."""
    gamma: Annotated[float, Field(ge=0)] = 0.5
    """simpo's target reward margin."""
    desirable_weight: Annotated[float, Field(gt=0)] = 1
    """kto's loss weight for answers whose label is true."""
    undesirable_weight: Annotated[float, Field(gt=0)] = 1
    """kto's loss weight for answers whose label is false."""
    reference: Name | None = None
    """The reference model of dpo and kto. Default: the model that the run starts from."""
    teacher: Name | None = None
    """The model or run that distill learns from. It needs the same vocabulary as model."""
    teacher_quantize: Literal["none", "int8", "nf4"] = "none"
    """Quantize the teacher's linear layers. A quantized teacher keeps its format."""
    # The commit of a `teacher` or `reference` on the Hub, which a resumed run keeps.
    frozen_revision: Name | None = Field(None, exclude=True)

    method: Literal["lora", "full", "dora", "loha", "lokr"] = "lora"
    """The adapter type, or full fine-tuning of all weights. Default: lora; full from scratch."""
    lora: LoraSettings = Field(default_factory=LoraSettings)
    quantize: Literal["none", "int8", "nf4"] = "none"
    """Quantize frozen linear layers; lora with nf4 is QLoRA. A quantized model keeps its format."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of matmuls (mixed precision). Trained weights are always kept in fp32."""
    compile: bool | None = None
    """Use torch.compile, which int8 matmuls also need. Default: when it speeds up the run."""

    batch: Count | None = None
    """The global batch size in examples or pairs. Accumulation is automatic. Default: 16."""
    batch_tokens: Count | None = None
    """The maximum tokens per step, instead of batch. A longer example is a step by itself."""
    steps: Count | None = None
    """The number of optimizer steps. The data repeats as needed."""
    epochs: Annotated[float, Field(gt=0)] | None = None
    """Passes over the data, instead of steps. Default: 1."""
    endless: bool = False
    """Repeat the data until the run is stopped, instead of steps or epochs."""
    shuffle: bool = True
    """Shuffle the examples in each epoch."""
    shuffle_buffer: Count = 10_000
    """How many rows of a stream are shuffled together."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The random seed for the data order, adapter initialization and dropout."""

    optimizer: Literal["adamw", "adamw8bit", "paged_adamw", "lion", "lion8bit", "muon", "sgd"] = (
        "adamw"
    )
    """sgd has no momentum. Default: adamw; muon for all weights from scratch."""
    lr: Annotated[float, Field(ge=0)] | None = None
    """The peak learning rate. Default: by objective, method and optimizer; 2e-4 for lora sft."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The optimizer's beta1 and beta2. Default: 0.9 and 0.999; 0.99 for Lion and from scratch."""
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """Applies to matrices, never to norms or biases."""
    clip: Annotated[float, Field(ge=0)] | None = 1
    """The maximum gradient norm; 0 disables gradient clipping."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] | None = None
    """The learning rate schedule. Default: cosine; wsd from scratch; constant if unbounded."""
    warmup: Annotated[int, Field(ge=0)] | None = None
    """The number of learning rate warmup steps. Default: 3% of the steps; 10% for preferences."""
    min_lr: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The last step's learning rate, as a fraction of lr."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The device type. cuda includes ROCm."""
    devices: Count | None = None
    """How many GPUs, or processes on a CPU. Default: all visible GPUs, or one process."""
    parallel: Literal["auto", "ddp", "fsdp", "pipeline"] = "auto"
    """The parallelism strategy. auto selects the fastest one that fits in memory."""
    stages: Annotated[int, Field(ge=2)] | None = None
    """Pipeline stages; the remaining devices are replicas. Default: the fewest that fit."""
    memory: ByteSizeText | None = Field(
        None,
        description="The memory limit per device or process, such as 4GB. Micro-batch size and "
        "gradient checkpointing adapt to it. Default: the free memory.",
    )

    out: Name | None = None
    """The run directory. Default: runs/ plus the model, the data and a hash of the settings."""
    save_every: Annotated[list[Interval], BeforeValidator(split_comma_list)] = Field(
        default_factory=list
    )
    """When to save a checkpoint: steps, epoch, minutes (10min), or several. Default: 5min."""
    keep: CountOrAll = 2
    """How many of the latest checkpoints to keep, or all. The best by evaluation is kept too."""
    resume: Name | None = None
    """The checkpoint to resume from. Default: the latest in out."""
    eval_every: Count | None = None
    """Steps between evaluations. There is always one after the last step."""

    trackers: Annotated[
        list[Literal["wandb", "tensorboard"]], BeforeValidator(split_comma_list)
    ] = Field(default_factory=list)
    """Experiment trackers to log to: wandb, tensorboard or both."""
    wandb: WandbSettings = Field(default_factory=WandbSettings)

    @model_validator(mode="before")
    @classmethod
    def _apply_dependent_defaults(cls, keys: dict[str, Any]) -> dict[str, Any]:
        is_scratch = is_true(keys.get("scratch"))
        defaults: dict[str, Any] = {"join": is_scratch or keys.get("context") is not None}
        if is_scratch and (keys.get("method") or "full") == "full":
            defaults |= {"method": "full", "optimizer": "muon"}
        if is_scratch or str(keys.get("optimizer")).startswith("lion"):
            defaults["betas"] = 0.9, 0.99
        if keys.get("objective") == "simpo":
            defaults["beta"] = 2.0
        # For these keys, null selects the default.
        nullable = ("join", "method", "optimizer", "betas", "beta", "template_variables")
        return defaults | {
            key: value for key, value in keys.items() if value is not None or key not in nullable
        }

    @model_validator(mode="before")
    @classmethod
    def _extract_hold_out(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Move a numeric `eval_data`, such as 0.05, to `hold_out`."""
        keys = {key: value for key, value in keys.items() if key != "hold_out"}
        value = keys.get("eval_data")
        if isinstance(value, float | int) or (
            isinstance(value, str) and re.fullmatch(r"\d*\.?\d+", value)
        ):
            if not 0 < float(value) < 1:
                raise ValueError(
                    "eval_data as a number is a fraction between 0 and 1, such as 0.05"
                )
            keys["hold_out"] = keys.pop("eval_data")
        elif value is None or (isinstance(value, list) and not value):
            keys.pop("eval_data", None)
        return keys

    @field_validator("betas", mode="before")
    @classmethod
    def _parse_betas(cls, value: Any) -> Any:
        return re.findall(r"[^\s,\[\]()]+", value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for keys in EXCLUSIVE_KEYS:
            if len(set_keys := [key for key in keys if getattr(self, key)]) > 1:
                raise ValueError(f"set {set_keys[0]} or {set_keys[1]}, not both")
        if len({source.weight is None for source in self.data}) > 1:
            raise ValueError("give every source in data a weight, or none of them")
        is_full = self.method == "full"
        changes_base_model = self.scratch or self.context or self.overrides
        for is_invalid, message in (
            (
                is_full and not self.merge,
                "merge: false needs an adapter, and method: full has none",
            ),
            (
                changes_base_model and not self.merge,
                "an adapter cannot hold what scratch, context or model_config change; keep merge",
            ),
            (
                is_full and self.quantize != "none",
                f"{self.quantize} weights cannot be trained; use an adapter or unset quantize",
            ),
            (
                self.method in ("loha", "lokr") and self.lora.dropout,
                f"{self.method} has no input dropout; unset lora.dropout",
            ),
            (
                self.parallel == "fsdp" and self.optimizer in UNSHARDABLE_OPTIMIZERS,
                f"{self.optimizer} needs unsharded matrices, which fsdp shards; "
                "use ddp or pipeline, or adamw or lion",
            ),
            (self.objective == "distill" and not self.teacher, "objective: distill needs teacher"),
            (self.teacher and self.objective != "distill", "teacher needs objective: distill"),
            (self.reference and not self.uses_reference, "reference needs objective: dpo or kto"),
            (
                self.is_preference and self.train_on == "all",
                f"{self.objective} scores only the answers; unset train_on",
            ),
            (
                self.objective == "kto" and self.batch == 1,
                "kto estimates its KL term from a step's other examples; set batch to 2 or more",
            ),
            (self.adapter and is_full, "method: full cannot continue an adapter; merge it first"),
            (self.adapter and self.scratch, "set scratch or adapter, not both"),
            (self.eval_every and not self.has_eval_data, "eval_every needs eval_data"),
            (self.stages and self.parallel != "pipeline", "stages needs parallel: pipeline"),
            (self.rope != "auto" and not self.context, "rope needs context"),
            (self.rope_base and self.rope != "base", "rope_base needs rope: base"),
            (
                self.wandb != WandbSettings() and "wandb" not in self.trackers,
                "wandb needs trackers: wandb",
            ),
        ):
            if is_invalid:
                raise ValueError(message)
        return self

    @property
    def has_eval_data(self) -> bool:
        return bool(self.eval_data or self.hold_out)

    @property
    def is_preference(self) -> bool:
        return self.objective in PREFERENCE_OBJECTIVES

    @property
    def uses_reference(self) -> bool:
        return "reference" in OBJECTIVE_KEYS[self.objective]

    @property
    def batch_size(self) -> int | None:
        return None if self.batch_tokens else self.batch or 16

    def get_unused_keys(self) -> list[str]:
        """Return the non-default settings that this objective, method or optimizer ignores."""
        other_keys = {key for keys in OBJECTIVE_KEYS.values() for key in keys}
        unused_keys = [
            key
            for key in sorted(other_keys.difference(OBJECTIVE_KEYS[self.objective]))
            if getattr(self, key) != Recipe.model_fields[key].default
        ]
        if self.is_preference and self.lora.dropout:
            unused_keys.append("lora.dropout")
        if self.method == "full" and self.lora != LoraSettings():
            unused_keys.append("lora")
        if self.optimizer == "sgd" and self.betas not in ((0.9, 0.999), (0.9, 0.99)):
            unused_keys.append("betas")
        return unused_keys

    def resolve_source(self, source: Source) -> Source:
        """Return `source` with its unset reader settings inherited from this recipe."""
        inherited_keys = ReaderSettings.model_fields.keys() - source.model_fields_set
        if source.model_fields_set & COLUMN_KEYS:
            inherited_keys -= COLUMN_KEYS
        return source.model_copy(update={key: getattr(self, key) for key in inherited_keys})

    def to_dict(self) -> dict[str, Any]:
        keys = self.model_dump(mode="json", by_alias=True)
        for name in ("data", "eval_data"):
            sources = getattr(self, name)
            keys[name] = [source.model_dump(exclude_unset=True) for source in sources] or None
        if self.hold_out:
            keys["eval_data"] = self.hold_out
        return keys

    def to_yaml(self) -> str:
        yaml, text = YAML(), io.StringIO()
        yaml.width = 2**30
        yaml.dump(self.to_dict(), text)
        return text.getvalue()

    @property
    def default_out_prefix(self) -> str:
        names = Path(self.model).name, Path(self.data[0].path).name.split(".")[0], ""
        return "runs/" + re.sub(r"[^\w.]+", "-", "-".join(names))

    def get_default_out(self, data_digest: str) -> str:
        non_defaults = self.model_dump(
            mode="json", exclude_defaults=True, exclude=RUNTIME_KEYS - {"resume"}
        )
        digest = hashlib.sha256(f"{non_defaults}{data_digest}".encode()).hexdigest()[:6]
        return self.default_out_prefix + digest


EXCLUSIVE_KEYS = [("steps", "epochs", "endless"), ("batch", "batch_tokens")]
# Settings that do not change the trained weights.
RUNTIME_KEYS = {
    *("device", "devices", "parallel", "stages", "memory", "compile", "trust_remote_code"),
    *("out", "save_every", "keep", "resume", "eval_every", "trackers", "wandb"),
    *ExportSettings.model_fields,
}
COLUMN_KEYS = {"text", "prompt", "completion", "rejected", "messages"}
SETTING_GROUPS: dict[str, type[Settings]] = {"lora": LoraSettings, "wandb": WandbSettings}


def _collect_fields() -> dict[str, FieldInfo]:
    fields = {}
    for key, field in Recipe.model_fields.items():
        if key in SETTING_GROUPS:
            for nested_key, nested_field in SETTING_GROUPS[key].model_fields.items():
                fields[f"{key}.{nested_key}"] = nested_field
        elif not field.exclude:
            fields[field.alias or key] = field
    return fields


# Maps each user-facing key, such as `lora.rank`, to the field that holds its help text.
SETTING_FIELDS = _collect_fields()
