"""Carry the tokenizer, templates, generation config and licence into a folder."""

import shutil
from pathlib import Path

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.convert.plan import Plan


def write_companions(checkpoint: Checkpoint, plan: Plan, folder: Path) -> None:
    for name in plan.companions:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint.source.path(name), folder / name)
