"""Hold our merge of an adapter against PEFT's own forward pass, with one block in memory at a time."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import torch

from mlx_assay.adapters.mlx_layout import MERGE_INSTEAD
from mlx_assay.adapters.peft_layout import write_peft
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.lora import ADAPTER_CONFIG, Adapter, with_adapter
from mlx_assay.checkpoint.lora.files import PEFT_WEIGHTS
from mlx_assay.checkpoint.text import read_json, write_json
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.reference.model import open_reference

_PROBE = "The ferry leaves at 7:45, unless fog closes the harbour.\ndef area(r):\n    return 3.14 * r ** 2"
_FLOAT32 = np.dtype("float32")


def error_against_peft(base: Checkpoint, adapter: Adapter, *, trust_remote_code: bool) -> float | None:
    """The largest difference between float32 logits, or None if PEFT cannot load the adapter."""
    merged = with_adapter(base, adapter, _FLOAT32)
    ids = torch.tensor([load_tokenizer(merged.folder(), trust_remote_code=trust_remote_code).encode(_PROBE)])
    # Whole tensors are put in place first, since each block is read from the checkpoint as it runs.
    unmerged = open_reference(
        with_adapter(base, replace(adapter, updates={}), _FLOAT32), trust_remote_code=trust_remote_code
    )
    with tempfile.TemporaryDirectory(prefix="mlx-assay-adapter-") as scratch:
        try:
            _save_for_peft(adapter, unmerged.model, Path(scratch))
            with warnings.catch_warnings(action="ignore"):
                adapted = peft.PeftModel.from_pretrained(unmerged.model, scratch, low_cpu_mem_usage=True)
            # This raises if PEFT left one of its own tensors unfilled.
            adapted.to(unmerged.device, torch.float32).eval()
        except (InputError, ValueError, TypeError, RuntimeError) as error:
            reason = str(error).partition("\n")[0].removesuffix(MERGE_INSTEAD).strip()
            notice(f"Note: PEFT cannot load this adapter, so the merge is not compared with it. {reason}")
            return None
        [expected] = unmerged.run([lambda: unmerged.model(ids.to(unmerged.device)).logits])
    ours = open_reference(merged, trust_remote_code=trust_remote_code)
    [found] = ours.run([lambda: ours.model(ids.to(ours.device)).logits])
    return (found - expected).abs().max().item()


def _save_for_peft(adapter: Adapter, model: torch.nn.Module, folder: Path) -> None:
    if adapter.layout != "peft":
        write_peft(adapter, model, "", folder)
        return
    # Given a `megatron_config`, PEFT imports whichever module the config names.
    config = read_json(adapter.source.path(ADAPTER_CONFIG)) | {"megatron_config": None}
    write_json(folder / ADAPTER_CONFIG, config)
    (folder / PEFT_WEIGHTS).symlink_to(adapter.source.path(PEFT_WEIGHTS))
