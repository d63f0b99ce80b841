"""Whether a folder's tensors and quantization settings are those of the model that its config describes."""

import fnmatch
from dataclasses import astuple

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.tied import has_head
from mlx_assay.errors import InputError
from mlx_assay.models.family import role_by_name
from mlx_assay.verify.context import BUILD_ERRORS, ModelPair
from mlx_assay.verify.diagnose.config import config_cause
from mlx_assay.verify.diagnose.tensors import tensor_cause
from mlx_assay.verify.finding import Fault, module_of
from mlx_assay.verify.parameters import Parameter, declared_width, part_names, stored_as
from mlx_assay.verify.runner import Layout


def fitted_weights(subject: ModelPair) -> dict[str, Parameter] | Fault:
    """Each parameter of the folder's model, or the reason why the folder cannot be this source's."""
    listed = set(subject.folder.shard_of.values())
    if stray := [
        name
        for name in fnmatch.filter(subject.folder.source.files, "model*.safetensors")
        if name not in listed
    ]:
        return Fault(
            stray[0], "surplus", f"{stray[0]} is not in the index, and yet mlx-lm loads it. Delete it."
        )
    found = _fit(subject, subject.folder.config)
    if not isinstance(found, Fault):
        return found
    cause = config_cause(subject, lambda config: not isinstance(_fit(subject, config), Fault))
    if cause is None:
        return found
    return Fault(found.module, "head" if found.kind == "head" else "config", f"{cause} {found.cause}")


def metadata_fault(config: Config, weights: dict[str, Parameter]) -> Fault | None:
    """mlx-lm infers a width that is not listed, but mlx-vlm and Swift take the config's word."""
    for name, stored in weights.items():
        if not name.endswith(".weight"):
            continue
        declared = declared_width(config, module_of(name), stored.width is not None)
        actual = astuple(stored.width) if stored.width else None
        if declared != actual:
            said, held = (
                "bits {}, group_size {}, mode {}".format(*w) if w else "floats" for w in (declared, actual)
            )
            cause = f"Wrong quantization metadata: config.json says {said}, and the tensors hold {held}."
            return Fault(module_of(name), "metadata", cause)
    return None


def _fit(subject: ModelPair, config: Config) -> dict[str, Parameter] | Fault:
    try:
        model, tensors = subject.mapped(config)
    except BUILD_ERRORS as error:
        return Fault("config.json", "load", f"The model does not load: {error}")
    if any(name.endswith(".global_scale") for name in tensors):
        raise InputError("Weights with a global scale cannot be verified. Convert the source with mlx-assay.")
    weights, layout = {}, Layout(model)
    if lost := subject.layout.layers[len(layout.layers) :]:
        count = f"{len(layout.layers)} of the source's {len(subject.layout.layers)}"
        return Fault(lost[0], "missing", f"Layers are missing: num_hidden_layers gives {count}.")
    if (
        "lm_head.weight" in subject.source.checkpoint.tensors
        and not has_head(subject.folder.tensors)
        and "lm_head.weight" in layout.shapes
    ):
        return Fault("lm_head", "head", "The source's own head is lost: lm_head.weight is missing.")
    for name, shape in layout.shapes.items():
        module = module_of(name)
        if name not in tensors:
            if role_by_name(module) == "head":
                return Fault(module, "head", f"The head is lost: it is not tied, and {name} is missing.")
            return Fault(module, "missing", f"The tensor {name} is missing.")
        if (original := subject.original(name)) is None or original.shape != shape:
            return Fault(
                module, "source", f"The source has no {name} of the shape {list(shape)}. Check --source."
            )
        if stored := stored_as(name, shape, tensors):
            weights[name] = stored
        elif flipped := stored_as(name, (*shape[:-2], *shape[:-3:-1]), tensors):
            return tensor_cause(subject, name, flipped) or Fault(
                module, "transposed", f"{name} has the transposed shape {list(flipped.shape)}."
            )
        else:
            parts = part_names(name, tensors)
            held = ", ".join(f"{part.rpartition('.')[2]} {list(tensors[part].shape)}" for part in parts)
            if len(parts) > 1 or not tensors[name].is_float:
                return Fault(
                    module,
                    "metadata",
                    f"Wrong quantization metadata: {held} make no weight of {list(shape)}.",
                )
            return Fault(module, "shape", f"The folder holds {held} where the shape {list(shape)} belongs.")
    used = {part for name in weights for part in part_names(name, tensors)}
    if surplus := [name for name in tensors if name not in used]:
        return Fault(module_of(surplus[0]), "surplus", f"The model has no place for the tensor {surplus[0]}.")
    return weights
