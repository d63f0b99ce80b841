"""Run probes through the PyTorch reference, or take its results from the cache."""

import traceback
from collections.abc import Sequence
from importlib.metadata import version
from itertools import takewhile

import numpy as np

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.devices.torch_gpu import CPU, offered_gpu, trusted_device
from mlx_assay.errors import InputError
from mlx_assay.reference.cache import FROM_GPU, Arrays, ReferenceCache
from mlx_assay.tasks.probes import Recording
from mlx_assay.transforms.basis import Basis, in_stream

FORMAT = 2


class _InBasis(Arrays):
    """The reference's results, with the states between its blocks as a folder in another basis has them."""

    def __init__(self, arrays: Arrays, basis: Basis) -> None:
        super().__init__(arrays.folder)
        self._basis = basis

    def __contains__(self, name: str) -> bool:
        return not name.startswith("inside.") and super().__contains__(name)

    def __getitem__(self, name: str) -> np.ndarray:
        array = super().__getitem__(name)
        return in_stream(array, self._basis) if name.startswith("layer.") else array


class Expected:
    """The reference's results for one source. PyTorch runs only for those that the cache lacks."""

    def __init__(
        self, source: Checkpoint, cache: ReferenceCache, trust_remote_code: bool, basis: Basis = ()
    ) -> None:
        self._source, self._cache, self._trusted, self._basis = source, cache, trust_remote_code, basis
        self._key = [FORMAT, __version__, version("torch"), version("transformers"), source.fingerprint()]
        self._key.append(source.config)
        self._prefix = "" if trusted_device(0) == CPU else FROM_GPU
        if offered_gpu() and not self._prefix:
            cache.disown(FROM_GPU)

    def get(self, requests: Sequence[Recording]) -> list[Arrays]:
        keys = [json_sha256([*self._key, request.probe.digest(), *request[1:]])[:32] for request in requests]
        keys = [self._prefix + key for key in keys]
        missing = {
            key: wanted for key, wanted in zip(keys, requests, strict=True) if not self._cache.get(key)
        }
        if missing:
            self._record(missing)
        found = [arrays for key in keys if (arrays := self._cache.get(key))]
        return [_InBasis(arrays, self._basis) for arrays in found] if self._basis else found

    def _record(self, requests: dict[str, Recording]) -> None:
        # transformers' models take seconds to import, which a full cache spares.
        from mlx_assay.verify.harness.recording import record

        drafts = {key: self._cache.draft() for key in requests}
        try:
            wanted = [(requests[key], draft) for key, draft in drafts.items()]
            record(self._source, wanted, trust_remote_code=self._trusted)
        except (InputError, OSError):
            raise
        except Exception as error:
            if not _came_from_transformers(error):
                raise
            cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
            raise InputError(
                f"PyTorch cannot run the source ({cause}). Check that transformers opens it."
            ) from error
        for key, draft in drafts.items():
            self._cache.store(key, draft)


def _came_from_transformers(error: Exception) -> bool:
    """Whether transformers, or a checkpoint's own code, raised it below the last frame of ours."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    below = takewhile(lambda module: not module.startswith("mlx_assay."), reversed(modules))
    return any(module.partition(".")[0] in ("transformers", "transformers_modules") for module in below)
