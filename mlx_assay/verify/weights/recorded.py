"""Hold one of our own folders to its `conversion.json`. The record can fail a folder, and never pass one."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatch

import numpy as np
from xxhash import xxh3_64

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.checkpoint.lora.merge import AdaptedSource
from mlx_assay.convert.record import RECORD, Record, read_record, rounding_device
from mlx_assay.verify.diagnose.tensors import tensor_fault
from mlx_assay.verify.finding import Finding, failed, module_of
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, stored_names
from mlx_assay.verify.weights.audit import Match

_BLOCK_ELEMENTS = 1 << 22
_IF_MEANT = f"If the change is meant, delete {RECORD} and give --source."


def record_of(folder: Checkpoint) -> Record | None:
    return read_record(folder.source.path(RECORD).parent) if RECORD in folder.source.files else None


def tensor_hash(tensor: LazyTensor) -> str:
    digest = xxh3_64()
    for start in range(0, tensor.size, _BLOCK_ELEMENTS):
        values = tensor.read_flat(start, min(start + _BLOCK_ELEMENTS, tensor.size))
        digest.update(np.ascontiguousarray(values).view(np.uint8).data)
    return digest.hexdigest()


def changed_tensor(
    pair: ModelPair, weights: dict[str, Parameter], hashes: Mapping[str, str]
) -> Finding | None:
    """The first tensor that is not as it was written. Which file holds it does not matter."""
    tensors = pair.folder.tensors
    changed = {name for name, tensor in tensors.items() if tensor_hash(tensor) != hashes.get(name)}
    for name, parameter in weights.items():
        if changed.intersection(stored_names(parameter)):
            return tensor_fault(
                pair, name, parameter, f"does not have the hash in {RECORD}", advice=_IF_MEANT
            )
    if changed:
        name = min(changed)
        return failed(module_of(name), "surplus", f"{RECORD} lists no such tensor as {name}. {_IF_MEANT}")
    if lost := hashes.keys() - tensors.keys():
        return failed(module_of(min(lost)), "missing", f"The tensor {min(lost)} is missing.")
    return None


def not_plainly_rounded(
    pair: ModelPair, weights: dict[str, Parameter], matches: dict[str, Match], record: Record
) -> Finding | None:
    """For `method: rtn`. Last bits may differ only where our arithmetic is not the conversion's."""
    source = pair.source.checkpoint
    is_computed = source.decoded_from or record.transforms or isinstance(source.source, AdaptedSource)
    is_repeatable = not is_computed and record.device == rounding_device()
    for name, parameter in weights.items():
        # mxfp4, mxfp8 and nvfp4 do not show the dtype that their weights were rounded to first.
        if matches[name] > (Match.ROUNDED if is_repeatable and parameter.dtype else Match.NUDGED):
            return tensor_fault(
                pair, name, parameter, f"is not plain rounding of the source's, as {RECORD} says it is"
            )
    return None


def changed_files(record: Record, hashes: Mapping[str, str]) -> Iterator[Finding]:
    """For a calibrated folder of format 1, whose record has no hashes but those of whole files."""
    for name, digest in record.files.items():
        if not fnmatch(name, "model*.safetensors"):
            continue
        if name not in hashes:
            cause = f"{RECORD} has the hash of {name}, which is gone, so only the source bounds the weights."
            yield Finding("warning", name, cause, "changed")
        elif hashes[name] != digest:
            yield failed(name, "changed", f"{name} does not have the hash in {RECORD}. {_IF_MEANT}")
