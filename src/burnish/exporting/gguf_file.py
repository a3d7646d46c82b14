"""Write fields and tensors in the GGUF container, and compare a file with them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Q8_0_BLOCK_SIZE = 32  # The number of values per scale.
_CHUNK_ROW_COUNT = 1024  # Processed at a time, to bound the memory for a large tensor.
# Q2_K, the coarsest type, has a relative error of 0.3 on normal values. A wrong tensor has 1.4.
_MAX_RELATIVE_QUANTIZATION_ERROR = 0.5
_MIN_QUANTIZATION_TOLERANCE = 1e-5  # Per value: the float16 scale of smaller blocks underflows.


@dataclass(frozen=True)
class WeightSpec:
    name: str  # In the GGUF file.
    shape: tuple[int, ...]
    ggml_type: str | None  # F32, BF16 or Q8_0; None if llama-quantize selects it.
    read: Callable[[], Tensor]  # Returns a contiguous tensor in llama.cpp's layout.


def write_file(path: Path, fields: dict[str, Any], weights: list[WeightSpec]) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, fields["general.architecture"])
    for key, value in fields.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for weight in weights:
        assert weight.ggml_type
        ggml_type = gguf.GGMLQuantizationType[weight.ggml_type]
        shape = gguf.quant_shape_to_byte_shape(weight.shape, ggml_type)
        writer.add_tensor_info(weight.name, shape, np.dtype("uint8"), math.prod(shape), ggml_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in weights:
            writer.write_tensor_data(_encode_tensor(weight.read(), weight.ggml_type))
    finally:
        writer.close()


def _split_rows(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.reshape(-1, tensor.shape[-1]).split(_CHUNK_ROW_COUNT)


def _encode_tensor(tensor: Tensor, ggml_type: str | None) -> np.ndarray:
    import gguf

    if ggml_type == "Q8_0":
        q8_0 = gguf.GGMLQuantizationType.Q8_0
        return np.concatenate(
            [gguf.quantize(chunk.float().numpy(), q8_0) for chunk in _split_rows(tensor)]
        )
    if ggml_type == "F32":
        return tensor.float().numpy()
    return tensor.bfloat16().view(torch.int16).numpy()


def find_first_difference(
    path: Path, fields: dict[str, Any], weights: list[WeightSpec]
) -> str | None:
    """Return the name of a field or tensor that differs, is missing or is unexpected."""
    import gguf

    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError):  # The file is shorter than its header says, or not GGUF.
        return "header"
    for key, value in fields.items():
        expected_value = float(np.float32(value)) if isinstance(value, float) else value
        if key not in reader.fields or reader.fields[key].contents() != expected_value:
            return key
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    for weight in weights:
        saved = tensors.pop(weight.name, None)
        if saved is None or not _is_same_tensor(saved, weight):
            return weight.name
    return next(iter(tensors), None)


def _is_same_tensor(saved: Any, weight: WeightSpec) -> bool:
    # llama-quantize drops leading dimensions of size 1.
    if (1,) * (len(weight.shape) - len(saved.shape)) + tuple(saved.shape[::-1]) != weight.shape:
        return False
    chunk_pairs = zip(_dequantize_chunks(saved), _split_rows(weight.read()), strict=True)
    if weight.ggml_type:
        return all(
            _is_within_tolerance(actual, expected.float(), weight.ggml_type)
            for actual, expected in chunk_pairs
        )
    squared_error, squared_tolerance = 0.0, math.prod(weight.shape) * _MIN_QUANTIZATION_TOLERANCE**2
    for actual, expected in chunk_pairs:
        squared_error += float((actual - expected).square().sum())
        squared_tolerance += float(expected.float().norm() * _MAX_RELATIVE_QUANTIZATION_ERROR) ** 2
    return squared_error <= squared_tolerance


def _dequantize_chunks(saved: Any) -> Iterator[Tensor]:
    import gguf

    rows = saved.data.reshape(-1, saved.data.shape[-1])
    for start in range(0, len(rows), _CHUNK_ROW_COUNT):
        chunk = rows[start : start + _CHUNK_ROW_COUNT]
        yield torch.tensor(gguf.dequantize(chunk, saved.tensor_type))


def _is_within_tolerance(actual: Tensor, expected: Tensor, ggml_type: str) -> bool:
    if ggml_type != "Q8_0":
        rounded = expected.bfloat16().float() if ggml_type == "BF16" else expected
        return torch.equal(actual, rounded)
    blocks = expected.reshape(-1, Q8_0_BLOCK_SIZE)
    scale = blocks.abs().amax(1, keepdim=True) / 127
    # Half the scale, plus up to 127 times the error of storing the scale in float16.
    tolerance = scale / 2 + 127 * (scale * 2**-10 + 2**-24)
    return bool(((actual.reshape(-1, Q8_0_BLOCK_SIZE) - blocks).abs() <= tolerance).all())
