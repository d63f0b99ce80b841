"""Decode a quantized source a second time, from its files, without `checkpoint.quantized`'s arithmetic."""

import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor
from mlx_assay.checkpoint.arrays import to_mlx
from mlx_assay.checkpoint.formats.shards import read_shards
from mlx_assay.checkpoint.quantized import quantization_settings
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.log import logger
from mlx_assay.reference.second_opinion import Opinion, first_line, to_torch, unexplained_error
from mlx_assay.upstream.transformers.source import is_conv1d

_OURS = "a second decoder"
_IS_SHARED = (
    "The format's own packages are not run, so a second decoder of ours stood in for them. "
    "Both follow our reading of the format."
)


class StoredWeight(NamedTuple):
    """One decoded weight, and the files' tensors that it came from."""

    name: str
    shape: tuple[int, ...]
    stored: dict[str, LazyTensor]
    settings: Config

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def first(self, *names: str) -> np.ndarray | None:
        return next((self.stored[name].read() for name in names if name in self.stored), None)

    def part(self, key: str) -> np.ndarray:
        return self.stored[f"{self.module}.{key}"].read()


def decoding_opinions(checkpoint: Checkpoint) -> Iterator[Opinion]:
    """One for each tensor that differs in kind from the files'. One tensor is in memory at a time."""
    if not checkpoint.decoded_from:
        return
    stored = read_shards(checkpoint.source).tensors
    settings = quantization_settings(checkpoint.source, checkpoint.json(CONFIG), stored)
    by, decode = _DECODERS.get(checkpoint.decoded_from, ("transformers", _small_floats))
    # In the files' order, so that a streamed source fetches each shard once.
    for name in sorted(checkpoint.tensors, key=lambda name: checkpoint.shard_of.get(name, "")):
        ours, stored_name = checkpoint.tensors[name], checkpoint.stored_as.get(name, name)
        if stored.get(stored_name) and (stored[stored_name].dtype, stored[stored_name].shape) == (
            ours.dtype,
            ours.shape,
        ):
            continue
        flips = not checkpoint.is_mlx and is_conv1d(checkpoint.config, name.removesuffix(".weight"))
        try:
            theirs = decode(StoredWeight(stored_name, ours.shape[:: -1 if flips else 1], stored, settings))
            theirs = theirs.T if flips else theirs
        except (ValueError, LookupError, TypeError, RuntimeError, AssertionError) as error:
            logger.debug("The traceback:", exc_info=True)
            yield Opinion(name, "", shared=f"{by} cannot decode it ({first_line(error)}).")
        else:
            shared = _IS_SHARED if by == _OURS else ""
            yield Opinion(name, by, unexplained_error(ours, theirs), shared)


def _from_mlx(array: mx.array) -> torch.Tensor:
    return torch.from_numpy(np.asarray(array))


def _mlx(weight: StoredWeight) -> torch.Tensor:
    """The weight's shape has fitted the model, and so it tells the width."""
    words, scales = (to_mlx(weight.part(key)) for key in ("weight", "scales"))
    bits, group_size = words.shape[-1] * 32 // weight.shape[-1], weight.shape[-1] // scales.shape[-1]
    if scales.dtype == mx.uint8:
        parts, mode = [scales], "nvfp4" if group_size == 16 else f"mxfp{bits}"
    else:
        parts, mode = [part.astype(mx.float32) for part in (scales, to_mlx(weight.part("biases")))], "affine"
    width = {"group_size": group_size, "bits": bits, "mode": mode}
    return _from_mlx(mx.dequantize(words, *parts, **width, dtype=mx.float32))


def _awq(weight: StoredWeight) -> torch.Tensor:
    from mlx_assay.upstream.mlx_lm.awq import dequantize_awq

    values = _from_mlx(dequantize_awq(*(to_mlx(weight.part(key)) for key in ("qweight", "qzeros", "scales"))))
    # AutoAWQ may scale an MLP's activation, which feeds the one projection that is as wide as it.
    mlp = weight.module.rpartition(".")[0]
    scales = weight.first(f"{mlp}.act.scales", f"{mlp}.gelu_impl.scales")
    is_fed = scales is not None and scales.shape == weight.shape[-1:] != weight.shape[:1]
    return values.float() / to_torch(scales).float() if scales is not None and is_fed else values


def _gptq(weight: StoredWeight) -> torch.Tensor:
    """MLX unpacks the codes, since it packs its own in the same way."""
    words, zero_words, scales = (weight.part(key) for key in ("qweight", "qzeros", "scales"))
    (outputs, inputs), bits = weight.shape, len(words) * 32 // weight.shape[1]

    def unpacked(rows: np.ndarray) -> np.ndarray:
        groups = mx.array(np.ascontiguousarray(rows).view(np.uint32).reshape(-1, bits))
        one = mx.ones((len(groups), 1))
        return np.array(mx.dequantize(groups, one, 0 * one, group_size=32, bits=bits)).reshape(len(rows), -1)

    layout = weight.settings.get("checkpoint_format") or weight.settings.get("format") or "gptq"
    if str(layout).lower() == "gptq_v2":
        zeros = unpacked(zero_words)
    elif bits == 3:
        zeros = (unpacked(zero_words) + 1) % 8
    else:  # As GPTQModel undoes the first layout: one is added to every field of a word at once.
        zeros = unpacked(zero_words + sum(1 << shift for shift in range(0, 32, bits)))
    if (group := weight.first(f"{weight.module}.g_idx")) is None:
        size = weight.settings.get("group_size")
        if not (isinstance(size, int) and size > 0 and -(-inputs // size) == len(scales)):
            size = inputs // len(scales)
        group = np.arange(inputs) // size
    values = unpacked(words.T).reshape(outputs, inputs)
    values -= zeros.T[:, group]
    values *= scales.astype(np.float32).T[:, group]
    return torch.from_numpy(values)


def _bitsandbytes(weight: StoredWeight) -> torch.Tensor:
    def part(key: str) -> torch.Tensor:
        return to_torch(weight.stored[weight.name + key].read())

    def looked_up(codes: torch.Tensor, prefix: str) -> torch.Tensor:
        scales = part(f".{prefix}absmax").flatten()
        if scales.dtype == torch.uint8:
            scales = looked_up(scales, "nested_") + state["nested_offset"]
        factors = scales.float().repeat_interleave(state[f"{prefix}blocksize"])[: len(codes)]
        return part(f".{prefix}quant_map").float()[codes.int()] * factors

    if (largest := weight.first(f"{weight.module}.SCB")) is not None:
        return part("") * to_torch(largest).float()[:, None] / 127
    text = weight.first(*(f"{weight.name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")))
    state, pairs = json.loads(np.asarray(text).tobytes()), part("").flatten().view(torch.uint8)
    codes = torch.stack([pairs // 16, pairs % 16], dim=1).flatten()[: math.prod(weight.shape)]
    return looked_up(codes, "").reshape(weight.shape).to(getattr(torch, state["dtype"]))


def _mxfp4(weight: StoredWeight) -> torch.Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = (to_torch(weight.stored[f"{weight.name}_{key}"].read()) for key in ("blocks", "scales"))
    return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32, rows_per_chunk=1 << 16)


def _small_floats(weight: StoredWeight) -> torch.Tensor:
    from mlx_assay.upstream.transformers.dequantize import dequantize_small_floats

    name = weight.name
    if (scales := weight.first(f"{name}_scale_inv", f"{name}_scale", f"{weight.module}.scale")) is None:
        raise LookupError("it has no scales by a name that transformers knows")
    codes, block = to_torch(weight.stored[name].read()), weight.settings.get("weight_block_size")
    if codes.dtype == torch.int8 and codes.shape == weight.shape:
        raise LookupError("it reads no 8-bit integers of ModelOpt's")
    # ModelOpt's blocks are 128 wide, and their scales keep the two axes that were reduced.
    if scales.ndim == 4 and codes.ndim == 2:
        scales, block = scales[:, 0, :, 0], [128, 128]
    values = dequantize_small_floats(codes, to_torch(scales), block)
    if (smoothing := weight.first(f"{weight.module}.pre_quant_scale")) is not None:
        values = values * to_torch(smoothing).float()
    # ModelOpt's NVFP4 has a second scale.
    return values if (overall := weight.first(f"{name}_scale_2")) is None else values.mul_(overall.item())


def _compressed_tensors(weight: StoredWeight) -> torch.Tensor:
    from compressed_tensors import BaseCompressor, QuantizationConfig, match_targets

    keys = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point")
    if f"{weight.module}.weight_g_idx" in weight.stored:
        raise ValueError("it no longer reads act-order groups")
    state = {
        key: to_torch(part)
        for key in (*keys, "weight_global_scale")
        if (part := weight.first(f"{weight.module}.{key}")) is not None
    }
    config = QuantizationConfig.model_validate(weight.settings)
    schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}
    layers = (torch.nn.Linear(1, 1, device="meta"), torch.nn.Embedding(1, 1, device="meta"))
    layer = layers["embed" in weight.module.rpartition(".")[2] and "Embedding" in schemes]
    if not (targets := match_targets(weight.module, layer, list(schemes))):
        raise LookupError("no group of its config names this tensor")
    scheme = schemes[targets[0]]
    layout = scheme.format or config.format
    compressor = BaseCompressor.get_value_from_registry(getattr(layout, "value", layout))
    return compressor.decompress(state, scheme)["weight"]


_DECODERS: dict[str, tuple[str, Callable[[StoredWeight], torch.Tensor]]] = {
    "mlx": ("MLX", _mlx),
    "awq": ("mlx-lm", _awq),
    "gptq": (_OURS, _gptq),
    "bitsandbytes": (_OURS, _bitsandbytes),
    "mxfp4": ("transformers", _mxfp4),
    "compressed-tensors": ("compressed-tensors", _compressed_tensors),
}
