"""Match a folder's tensors to the parameters of the model that a config describes."""

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.tied import has_head
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.verify.diagnose.config import config_cause
from mlx_assay.verify.diagnose.tensors import tensor_cause
from mlx_assay.verify.finding import Finding, failed, module_of
from mlx_assay.verify.harness.definition import DefinitionError
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, part_names, stored_as
from mlx_assay.verify.harness.streamed import Layout


def fit_parameters(pair: ModelPair) -> dict[str, Parameter] | Finding:
    """Each parameter of the folder's model, or the reason why the folder cannot be this source's."""
    found = _fit(pair, pair.folder.config)
    if not isinstance(found, Finding):
        return found
    cause = config_cause(pair, lambda config: not isinstance(_fit(pair, config), Finding))
    if cause is None:
        return found
    return failed(found.place, "head" if found.kind == "head" else "config", f"{cause} {found.cause}")


def _fit(pair: ModelPair, config: Config) -> dict[str, Parameter] | Finding:
    try:
        model, tensors = pair.mapped(config)
    except DefinitionError as error:
        logger.debug("The model does not load:", exc_info=True)
        # If the source's config and tensors do not load either, this raises, and the folder is not blamed.
        pair.mapped(pair.source.config, pair.source.checkpoint.tensors)
        return failed("config.json", "load", f"The model does not load: {error}.")
    if any(name.endswith(".global_scale") for name in tensors):
        raise InputError("Weights with a global scale cannot be verified. Convert the source with mlx-assay.")
    weights, layout = {}, Layout(model, pair.role)
    if lost := pair.layout.layers[len(layout.layers) :]:
        count = f"{len(layout.layers)} of the source's {len(pair.layout.layers)}"
        return failed(lost[0], "missing", f"Layers are missing: num_hidden_layers gives {count}.")
    if (
        "lm_head.weight" in pair.source.checkpoint.tensors
        and not has_head(pair.folder.tensors)
        and "lm_head.weight" in layout.shapes
    ):
        return failed("lm_head", "head", "The source's own head is lost: lm_head.weight is missing.")
    for name, shape in layout.shapes.items():
        module = module_of(name)
        if name not in tensors:
            if pair.role(module) == "head":
                return failed(module, "head", f"The head is lost: it is not tied, and {name} is missing.")
            return failed(module, "missing", f"The tensor {name} is missing.")
        if (original := pair.original(name)) is None or original.shape != shape:
            return failed(
                module, "source", f"The source has no {name} of the shape {list(shape)}. Check --source."
            )
        if parameter := stored_as(name, shape, tensors):
            weights[name] = parameter
        elif flipped := stored_as(name, (*shape[:-2], *shape[:-3:-1]), tensors):
            return tensor_cause(pair, name, flipped) or failed(
                module, "transposed", f"{name} has the transposed shape {list(flipped.shape)}."
            )
        else:
            parts = part_names(name, tensors)
            held = ", ".join(f"{part.rpartition('.')[2]} {list(tensors[part].shape)}" for part in parts)
            if len(parts) > 1 or not tensors[name].is_float:
                return failed(
                    module,
                    "metadata",
                    f"Wrong quantization metadata: {held} make no weight of {list(shape)}.",
                )
            return failed(module, "shape", f"The folder holds {held} where the shape {list(shape)} belongs.")
    used = {part for name in weights for part in part_names(name, tensors)}
    if surplus := [name for name in tensors if name not in used]:
        return failed(
            module_of(surplus[0]), "surplus", f"The model has no place for the tensor {surplus[0]}."
        )
    return weights
