"""Rewrite an adapter from PEFT's layout into mlx-lm's, or back, and map it into its base's basis."""

from dataclasses import replace
from pathlib import Path

from safetensors.numpy import save

from mlx_assay.adapters.mlx_layout import in_mlx_layout, naming
from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.lora import ADAPTER_CONFIG, Adapter, open_adapter
from mlx_assay.checkpoint.lora.files import MLX_WEIGHTS
from mlx_assay.checkpoint.lora.merge import without_starts
from mlx_assay.checkpoint.text import write_json
from mlx_assay.convert.options import Options
from mlx_assay.convert.record import read_record
from mlx_assay.convert.sources import fitted_adapter, open_weights
from mlx_assay.convert.write.staging import staged
from mlx_assay.errors import InputError
from mlx_assay.models.repairs import moves_in
from mlx_assay.transforms.adapters import moved_adapter, rebased_adapter, way_into
from mlx_assay.transforms.basis import Basis, basis_of
from mlx_assay.transforms.transform import original_config


def convert_adapter(source: str | Path, output: Path, base: str | None, layout: str | None) -> str:
    """Returns the layout that was written. The base gives the modules' names, which differ in the two."""
    adapter = open_adapter(source)
    already = InputError(f"{source} is an adapter for {layout} already. Use it as it is.")
    if layout == adapter.layout and not (base and layout == "mlx-lm"):
        raise already
    checkpoint = _open_base(adapter, base)
    basis = basis_of(checkpoint.source)
    way = way_into(adapter, basis)
    if layout == adapter.layout and not way:
        raise already
    # PEFT cannot open a folder in another basis, so an adapter is mapped into one for mlx-lm alone.
    layout = layout or ("mlx-lm" if adapter.layout == "peft" or (basis and way) else "peft")
    with staged(output, "adapter") as stage:
        if layout == "mlx-lm":
            _write_for_mlx_lm(adapter, way, checkpoint, stage.folder)
        else:
            _write_for_peft(
                rebased_adapter(adapter, way_into(adapter, basis, back=True)), checkpoint, stage.folder
            )
    return layout


def _open_base(adapter: Adapter, base: str | None) -> Checkpoint:
    if base:
        return open_checkpoint(base)
    if not adapter.base:
        raise InputError(f"{ADAPTER_CONFIG} does not name the adapter's model. Give it with --base.")
    try:
        return open_checkpoint(adapter.base)
    except InputError as error:
        raise InputError(f"{error} It is the adapter's base model: give a copy of it with --base.") from error


def _write_for_mlx_lm(adapter: Adapter, way: Basis, checkpoint: Checkpoint, folder: Path) -> None:
    base = open_weights(checkpoint, Options(dequantize=True))
    quantized = bool(checkpoint.config.get("quantization") or checkpoint.config.get("quantization_config"))
    # A folder in another basis, or a repaired one, no longer has the weights that training started from.
    if not (way or moves_in(checkpoint.config)):
        adapter = without_starts(adapter, base.checkpoint)
    elif adapter.start:
        raise InputError(
            f"init_lora_weights={adapter.start} takes a part out of the original's weights, which this "
            "folder has changed. Convert the adapter with the original as --base, and use that."
        )
    adapter = rebased_adapter(moved_adapter(adapter, moves_in(base.config)), way)
    config, weights = in_mlx_layout(
        adapter, base.model, base.family.role, lambda name: base.weights[name].read(), quantized=quantized
    )
    (folder / MLX_WEIGHTS).write_bytes(save(weights, {"format": "mlx"}))
    write_json(folder / ADAPTER_CONFIG, naming(checkpoint.source) | config)


def _write_for_peft(adapter: Adapter, checkpoint: Checkpoint, folder: Path) -> None:
    from mlx_assay.adapters.peft_layout import write_peft
    from mlx_assay.models.registry import family_for
    from mlx_assay.reference.model import build_skeleton

    checkpoint = replace(checkpoint, config=original_config(checkpoint.config))
    adapter = fitted_adapter(adapter, checkpoint)
    model = build_skeleton(checkpoint, family_for(checkpoint.config).reference, trust_remote_code=False)
    # PEFT cannot open an MLX folder, so the adapter names what that was converted from.
    record = read_record(Path(checkpoint.source.id))
    write_peft(adapter, model, record.source if record else checkpoint.source.id, folder)
