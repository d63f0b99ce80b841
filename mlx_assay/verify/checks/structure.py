"""Are the folder's files, tensors and listed widths those of the model that its config describes?"""

import fnmatch
from collections.abc import Iterator
from dataclasses import astuple

from mlx_assay.checkpoint import Config
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed, module_of
from mlx_assay.verify.harness.parameters import Parameter, declared_width


def check(context: Context) -> Iterator[Finding]:
    folder = context.pair.folder
    listed = set(folder.shard_of.values())
    for name in fnmatch.filter(folder.source.files, "model*.safetensors"):
        if name not in listed:
            yield failed(name, "surplus", f"{name} is not in the index, and yet mlx-lm loads it. Delete it.")
    if isinstance(context.fit, Finding):
        yield context.fit
    elif fault := _wrong_width(folder.config, context.parameters):
        yield fault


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
