"""Which quantization a checkpoint has. Its tensors decide, since a config may be stale or silent."""

from collections.abc import Mapping

import numpy as np

from mlx_assay.checkpoint.quantized.bitsandbytes import STATE
from mlx_assay.checkpoint.quantized.scaled import FP8_DTYPES
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import Config, read_json
from mlx_assay.errors import InputError

SETTINGS_KEYS = ("quantization_config", "compression_config", "quantization")
SCALED_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "compressed-tensors", "modelopt")
# Older exports keep their settings in a file of their own.
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_KNOWN_METHODS = ("gptq", "awq", "mxfp4", "bitsandbytes", *SCALED_METHODS)
# These keep float weights, and round or rotate them as they run.
_AT_RUN_TIME = ("bitnet", "fp_quant")
_FP8_BLOCK = [128, 128]

Tensors = Mapping[str, LazyTensor]


def declared_settings(source: Source, config: Config) -> Config:
    """What the files say. `quant_method` is always there, and in lower case, unless they say nothing."""
    settings = _declared(source, config)
    # Before `quant_method` existed, bitsandbytes was the only one.
    usual = "bitsandbytes" if settings.keys() & {"load_in_4bit", "load_in_8bit"} else None
    return settings and settings | {"quant_method": str(settings.get("quant_method", usual)).lower()}


def _declared(source: Source, config: Config) -> Config:
    for section in (config, config.get("text_config")):
        for key in SETTINGS_KEYS:
            if isinstance(section, dict) and (settings := section.get(key)):
                if not isinstance(settings, dict):
                    raise InputError(f"{key} in config.json must be a JSON object. Download it again.")
                # ModelOpt names its algorithm, and not always itself.
                return ({"quant_method": "modelopt"} if "quant_algo" in settings else {}) | settings
    for name, method in _SETTINGS_FILES.items():
        if name in source.files:
            return {"quant_method": method} | read_json(source.path(name))
    return {}


def quantization_settings(source: Source, config: Config, tensors: Tensors) -> Config:
    """The declared settings if the tensors bear them out, and else those that the tensors show."""
    declared = declared_settings(source, config)
    method = declared.get("quant_method")
    if method in _AT_RUN_TIME or declared.get("transform_config"):
        return declared
    if not any(len(tensor.shape) > 1 and _is_coded(name, tensor) for name, tensor in tensors.items()):
        # With floats for storage, only bitsandbytes' states tell.
        return {"quant_method": "bitsandbytes"} if any(map(STATE.fullmatch, tensors)) else {}
    if method and method not in _KNOWN_METHODS:
        return declared
    shown = _shown_method(tensors)
    if shown is None or shown == method or (shown in SCALED_METHODS and method in SCALED_METHODS):
        return declared
    return {"quant_method": shown} | _shown_settings(shown, tensors)


def has_mlx_codes(tensors: Tensors) -> bool:
    scaled = (f"{name.removesuffix('.scales')}.weight" for name in tensors if name.endswith(".scales"))
    return any(name in tensors and tensors[name].dtype == np.uint32 for name in scaled)


def _is_coded(name: str, tensor: LazyTensor) -> bool:
    """Masks and positions are the integers that a float model may store."""
    return not tensor.is_float and not name.endswith(("bias", "mask", "position_ids", "tid2eid"))


def _first(tensors: Tensors, ending: str) -> str | None:
    """The module of the first tensor whose name ends so."""
    return next((name.removesuffix(ending) for name in tensors if name.endswith(ending)), None)


def _shown_method(tensors: Tensors) -> str | None:
    if any(map(STATE.fullmatch, tensors)) or _first(tensors, ".SCB"):
        return "bitsandbytes"
    if module := _first(tensors, ".qweight"):
        codes, zeros, scales = (tensors.get(f"{module}.{key}") for key in ("qweight", "qzeros", "scales"))
        if not (
            codes and zeros and scales and len(codes.shape) == len(zeros.shape) == len(scales.shape) == 2
        ):
            return None
        # GPTQ packs along the inputs, and AWQ along the outputs.
        if codes.shape[1] == scales.shape[1]:
            return "gptq"
        return "awq" if codes.shape[1] == zeros.shape[1] and 8 * codes.shape[1] == scales.shape[1] else None
    if _first(tensors, "_proj_blocks"):
        return "mxfp4"
    if _first(tensors, ".weight_scale_2"):
        return "modelopt"
    if _first(tensors, ".weight_packed"):
        return "compressed-tensors"
    if module := _first(tensors, ".weight_scale") or _first(tensors, "_scale_inv"):
        codes = tensors.get(f"{module}.weight") or tensors.get(module)
        if codes:
            return "fp8" if codes.dtype in FP8_DTYPES else "compressed-tensors"
    return None


def _shown_settings(method: str, tensors: Tensors) -> Config:
    """What a layout needs and its shapes do not tell. A few elements of one weight are read."""
    if method == "gptq":
        return _gptq_settings(tensors, _first(tensors, ".qweight") or "")
    if method == "compressed-tensors" and (module := _first(tensors, ".weight_shape")):
        shape, words = tensors[f"{module}.weight_shape"], tensors.get(f"{module}.weight_packed")
        if words and words.shape and shape.dtype.kind == "i" and 0 < shape.size < 4:
            bits = words.shape[-1] * 32 // max(1, int(shape.peek(0, shape.size)[-1]))
            return {"config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": bits}}}}
    return {"weight_block_size": _FP8_BLOCK} if method == "fp8" else {}


def _gptq_settings(tensors: Tensors, module: str) -> Config:
    order, zeros, scales = (tensors.get(f"{module}.{key}") for key in ("g_idx", "qzeros", "scales"))
    assert zeros and scales
    settings: Config = {}
    if order and order.dtype.kind == "i" and order.size:
        settings["desc_act"] = bool((np.diff(order.peek(0, order.size)) < 0).any())
    # A symmetric grid's zero is the middle code. The usual layout stores one less, and the second does not.
    bits = zeros.shape[1] * 32 // max(1, scales.shape[1])
    if bits in (2, 4, 8) and zeros.size and zeros.dtype == np.int32:
        middle = sum(1 << shift for shift in range(bits - 1, 32, bits))
        if (zeros.peek(0, zeros.shape[1]).view(np.uint32) == middle).all():
            settings["checkpoint_format"] = "gptq_v2"
    return settings
