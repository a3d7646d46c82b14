"""Load a saved model or adapter as its users will, with only transformers and peft."""

from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from burnish.data.pretrained import load_pretrained
from burnish.data.tokenizer_loading import load_tokenizer
from burnish.kernels.portable.quantization import has_bitsandbytes
from burnish.model.config import get_config_to_dequantize, get_model_class
from burnish.model.dequantization import load_dequantized_model


def load_hf_model(
    name: str, trust_remote_code: bool, revision: str | None = None, **options: Any
) -> Any:
    config = load_pretrained(
        transformers.AutoConfig, name, trust_remote_code, "model", revision=revision
    )
    options["revision"] = revision
    if not get_config_to_dequantize(config):
        return load_pretrained(
            get_model_class(config), name, trust_remote_code, "weights of", **options
        )
    legacy_dtype = options.pop("torch_dtype", None)
    dtype = options.get("dtype") or legacy_dtype
    model, loading_info = load_dequantized_model(name, trust_remote_code, config, **options)
    if dtype not in (None, "auto"):
        # Cast after rounding to bf16, since those are the weights that an adapter was trained on.
        model.config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        for parameter in model.parameters():
            if parameter.dtype == torch.bfloat16:
                parameter.data = parameter.data.to(model.config.dtype)
    return (model, loading_info) if options.get("output_loading_info") else model


def load_saved_model(
    name: str, trust_remote_code: bool, base_name: str | None = None, **options: Any
) -> tuple[Any, Any]:
    """Return the model and its tokenizer. `base_name` overrides an adapter's base model."""
    revision = options.get("revision")
    if not Path(name, "adapter_config.json").exists():
        tokenizer = load_tokenizer(name, trust_remote_code, revision)
        return load_hf_model(name, trust_remote_code, **options), tokenizer
    has_bitsandbytes()  # Import it without its kernel download, before peft imports it.
    config = peft.PeftConfig.from_pretrained(name)
    options["revision"] = revision = revision or config.revision
    base_name = base_name or str(config.base_model_name_or_path)
    tokenizer_name = name if Path(name, "tokenizer_config.json").exists() else base_name
    tokenizer = load_tokenizer(tokenizer_name, trust_remote_code, revision)
    base_model = load_hf_model(base_name, trust_remote_code, **options)
    if len(tokenizer) > len(base_model.get_input_embeddings().weight):
        base_model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.random.fork_rng([]):  # peft randomly initializes weights before loading them.
        model = peft.PeftModel.from_pretrained(base_model, name)
    if Path(name, "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model, tokenizer
