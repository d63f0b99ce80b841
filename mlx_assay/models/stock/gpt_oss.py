"""gpt-oss: its experts are stored transposed, with the gate's and the up projection's rows interleaved."""

from dataclasses import replace

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor
from mlx_assay.models.fixes import (
    Fixes,
    Shapes,
    Weights,
)
from mlx_assay.models.mapping import MappedTensor


def relayout(weights: Weights, shapes: Shapes, config: Config) -> Weights:
    """Float experts are `[experts, inputs, outputs]`, and `sanitize` expects `[experts, outputs, inputs]`."""
    for name in list(weights):
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
    return weights


def repack(name: str, weight: MappedTensor, checkpoint: Checkpoint) -> MappedTensor:
    """Keep the MXFP4 codes. Every other row is too many spans to trace, so the rows are picked here."""
    source = weight.sources[0]
    packed = checkpoint.packed.get(source)
    if weight.packed or packed is None or packed.decoded is not checkpoint.tensors[source]:
        return weight
    step, first = 2 if source.endswith("gate_up_proj") else 1, int(name.endswith(".up_proj.weight"))

    def rows_of(part: LazyTensor) -> LazyTensor:
        shape = (*weight.shape[:-1], part.shape[-1])
        return LazyTensor.by_rows(
            shape, part.dtype, lambda a, b: part.read_rows(a * step, b * step)[first::step]
        )

    return replace(weight, packed=packed._replace(parts=tuple(map(rows_of, packed.parts))))


FIXES = Fixes(relayout=relayout, repack=repack, splits=True)
