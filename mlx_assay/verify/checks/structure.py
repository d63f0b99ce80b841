"""Are the folder's files, tensors and listed widths those of the model that its config describes?"""

from collections.abc import Iterator
from dataclasses import astuple
from itertools import islice

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.models.mapping import some_tensors
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed, module_of
from mlx_assay.verify.harness.parameters import Parameter, declared_width, model_dtype, stored_names
from mlx_assay.verify.weights.audit import Match
from mlx_assay.verify.weights.files import check_files
from mlx_assay.verify.weights.recorded import record_of


def check(context: Context) -> Iterator[Finding]:
    pair, folder = context.pair, context.pair.folder
    runtime = "mlx-lm" if pair.is_text_only else pair.source.family.runtime
    yield from check_files(folder, runtime, is_ours=record_of(folder) is not None)
    if isinstance(context.fit, Finding):
        yield context.fit
        return
    if fault := _wrong_width(folder.config, context.parameters):
        yield fault
    yield from islice(_wrong_dtypes(context), 1)
    used = {name for parameter in context.parameters.values() for name in stored_names(parameter)}
    if unused := sorted(folder.tensors.keys() - used):
        cause = f"The model drops {some_tensors(unused)} when it loads, so those bytes serve nothing."
        yield Finding("warning", module_of(unused[0]), cause, "surplus")


def _wrong_dtypes(context: Context) -> Iterator[Finding]:
    """Failures come first. A tensor may be wider than the rest, or have the source's own dtype."""
    pair, weights = context.pair, context.parameters
    originals = {name: original for name in weights if (original := pair.original(name)) and original.dtype}
    dtypes = {
        name: [part.dtype for part in each.parts[bool(each.width) :]]
        for name, each in weights.items()
        if name in originals and not (each.width and each.width.mode != "affine")
    }
    for name, held in dtypes.items():
        if wrong := [dtype for dtype in held if dtype not in FLOAT_DTYPES.values()]:
            cause = f"{name} is stored as {wrong[0]}, where bfloat16, float16 or float32 belongs."
            yield failed(module_of(name), "dtype", cause)
    usual = model_dtype(weights)
    odd = {
        name: dtype
        for name, held in dtypes.items()
        for dtype in held
        if dtype not in (usual, FLOAT_DTYPES["float32"], originals[name].dtype)
    }
    for name, dtype in odd.items():
        if usual == FLOAT_DTYPES["float32"] and context.matches[name] != Match.EXACT:
            yield failed(module_of(name), "dtype", f"{name} is rounded to {dtype}, in a model of {usual}.")
    for name, dtype in odd.items():
        cause = f"{name} is {dtype}, in a model of {usual}. MLX computes in float32 from there on."
        yield Finding("warning", module_of(name), cause, "dtype")


def _wrong_width(config: Config, weights: dict[str, Parameter]) -> Finding | None:
    """mlx-lm infers a width that is not listed, but mlx-vlm and Swift take the config's word."""
    for name, parameter in weights.items():
        if not name.endswith(".weight"):
            continue
        declared = declared_width(config, module_of(name), parameter.width is not None)
        actual = astuple(parameter.width) if parameter.width else None
        if declared != actual:
            said, held = (
                "bits {}, group_size {}, mode {}".format(*w) if w else "floats" for w in (declared, actual)
            )
            cause = f"Wrong quantization metadata: config.json says {said}, and the tensors hold {held}."
            return failed(module_of(name), "metadata", cause)
    return None
