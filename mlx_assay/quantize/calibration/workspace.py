"""What a calibration keeps on disk: its results, and enough to go on after a kill."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.formats.mapped import npy_tensor
from mlx_assay.disk import write_array, written_whole
from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.target import Rounded, Target


class Workspace:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self._device = folder, device

    def save(self, name: str, value: Any) -> None:
        # Through a Python file, a full disk is an OSError.
        with written_whole(self.folder / f"{name}.pt") as unfinished, unfinished.open("wb") as file:
            torch.save(value, file)

    def load(self, name: str) -> Any:
        """None if nothing was saved under this name."""
        path = self.folder / f"{name}.pt"
        return torch.load(path, self._device, weights_only=True) if path.is_file() else None

    def claim(self) -> None:
        """Drop what another device has left: that one may since have been found wrong."""
        if self.load("device") != str(self._device):
            # The position goes first, so that a kill here cannot leave one without its results.
            self.discard("position")
            for path in (*self.folder.glob("[!.]*.pt"), *self.folder.glob("[!.]*.npy")):
                path.unlink()
            self.save("device", str(self._device))

    def discard(self, name: str) -> None:
        (self.folder / f"{name}.pt").unlink(missing_ok=True)

    def keep(self, target: Target, slabs: list[Rounded]) -> None:
        """Store a target's slabs, which follow each other row by row, as MLX packs them."""
        assert target.width
        if not all(slab.scales.isfinite().all() and slab.biases.isfinite().all() for slab in slabs):
            raise InputError(
                f"Tensor {target.name} holds NaN, or a value past the range of its dtype. "
                "Check the checkpoint, or use --dtype float32."
            )
        parts = {
            "weight": [_pack(slab.codes.cpu().numpy(), target.width.bits) for slab in slabs],
            "scales": [slab.scales.cpu().numpy() for slab in slabs],
            "biases": [slab.biases.cpu().numpy() for slab in slabs],
        }
        for part, arrays in parts.items():
            whole = np.concatenate([array.reshape(-1) for array in arrays])
            name = f"{target.name.removesuffix('weight')}{part}"
            with written_whole(self.folder / f"{name}.npy") as unfinished:
                write_array(unfinished, whole.reshape(*target.weight.shape[:-1], -1))


def kept_tensors(folder: Path) -> dict[str, LazyTensor]:
    """The codes, scales and biases that `Workspace.keep` has stored, under their names in the model."""
    return {path.stem: npy_tensor(path) for path in folder.glob("[!.]*.npy")}


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes fill a little-endian bit stream, so eight of them make `bits` bytes."""
    eights = codes.reshape(-1, 8)
    words = np.zeros(len(eights), np.uint64)
    for place in range(8):
        words |= eights[:, place].astype(np.uint64) << np.uint64(place * bits)
    return np.ascontiguousarray(words.view(np.uint8).reshape(-1, 8)[:, :bits]).reshape(-1).view(np.uint32)
