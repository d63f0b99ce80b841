"""Check our merge of an adapter against PEFT's own forward pass. One block is in memory at a time."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from mlx_assay.adapters.mlx_layout import MERGE_INSTEAD
from mlx_assay.adapters.peft_layout import write_peft
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.lora import Adapter, with_adapter
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert.job import Job
from mlx_assay.convert.sources import fitted_adapter, float_source, mergeable_adapter, merged_adapters
from mlx_assay.devices.confirm import confirmed_on_cpu
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.log import logger, notice
from mlx_assay.models.repairs import moves_in, unrepaired
from mlx_assay.reference.merges import link_for_peft, load_peft
from mlx_assay.reference.model import open_reference
from mlx_assay.transforms.adapters import moved_adapter, way_into
from mlx_assay.transforms.basis import basis_of
from mlx_assay.transforms.transform import undoing

_PROBE = "The ferry leaves at 7:45, unless fog closes the harbour.\ndef area(r):\n    return 3.14 * r ** 2"
_FLOAT32 = np.dtype("float32")
# Summing in another order moves a real model's float32 logits by about 1e-4.
_MAX_ERROR = 2e-3


def check_merge(job: Job, files: Source) -> float | None:
    """The largest difference from PEFT's logits over the job's adapters, before any rounding.

    It raises CheckFailed if that is too large, and returns None if no adapter could be compared.
    """
    if job.family.runtime is None or not job.checkpoint.has_tokenizer:
        notice("Note: the merge is not compared with PEFT, which takes a text model and its tokenizer.")
        return None
    exact = replace(job.options, dtype="float32")
    base, errors = float_source(files, None, exact, merges=False), []
    for adapter in merged_adapters(files, exact):
        compare = partial(_error_against_peft, base, adapter, trust_remote_code=exact.trust_remote_code)
        error = confirmed_on_cpu(compare, lambda error: not (error or 0) <= _MAX_ERROR)
        if error is not None:
            if not error <= _MAX_ERROR:
                raise CheckFailed(
                    f"The merge's logits are {error:.2g} from PEFT's, so nothing was written. "
                    "Merge the adapter in PEFT, and convert the result."
                )
            errors.append(error)
        base = with_adapter(base, mergeable_adapter(adapter, base), _FLOAT32)
    return max(errors, default=None)


def _error_against_peft(base: Checkpoint, adapter: Adapter, *, trust_remote_code: bool) -> float | None:
    """The largest difference between float32 logits, or None if PEFT cannot load the adapter."""
    merged = with_adapter(base, mapped := mergeable_adapter(adapter, base), _FLOAT32)
    # PEFT cannot change a basis, so it is given the mapped adapter in place of the files.
    if way_into(adapter, basis_of(base.source)):
        adapter = replace(moved_adapter(mapped, undoing(moves_in(base.config))), layout="mlx-lm")
    # PEFT knows the model only as it was before any repair.
    base = unrepaired(base)
    adapter = fitted_adapter(adapter, base)
    ids = torch.tensor([load_tokenizer(merged.folder(), trust_remote_code=trust_remote_code).encode(_PROBE)])
    # Whole tensors are put in place first, since each block is read from the checkpoint as it runs. So is
    # PiSSA's change of the base, whose float32 noise in PEFT adds up over a model. `verify` compares that.
    unmerged = open_reference(
        with_adapter(base, adapter.untrained(), _FLOAT32),
        trust_remote_code=trust_remote_code,
    )
    with tempfile.TemporaryDirectory(prefix="mlx-assay-adapter-") as scratch:
        try:
            _save_for_peft(adapter, unmerged.model, Path(scratch))
            load_peft(unmerged, scratch)
        except (InputError, ValueError, TypeError, RuntimeError) as error:
            logger.debug("The traceback:", exc_info=True)
            reason = str(error).partition("\n")[0].removesuffix(MERGE_INSTEAD).strip()
            notice(f"Note: PEFT cannot load this adapter, so the merge is not compared with it. {reason}")
            return None
        [expected] = unmerged.run([lambda: unmerged.model(ids.to(unmerged.device)).logits])
    ours = open_reference(merged, trust_remote_code=trust_remote_code)
    [found] = ours.run([lambda: ours.model(ids.to(ours.device)).logits])
    return (found - expected).abs().max().item()


def _save_for_peft(adapter: Adapter, model: torch.nn.Module, folder: Path) -> None:
    if adapter.layout == "peft":
        link_for_peft(adapter, folder)
    else:
        write_peft(adapter, model, "", folder)
