"""sentence-transformers' own modules, without their weights.

`SentenceTransformer(folder)` reads every weight at once. To hold one block at a time, we load its modules
one by one, and replace the two private steps that read weights.
"""

from pathlib import Path
from typing import Any
from unittest.mock import patch

from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling

normalize, logit_score = Normalize, LogitScore


def text_module(folder: Path, skeleton: Any, default_task: str | None) -> Any:
    """The first module, for its `preprocess`. `_load_model` gives the skeleton, which is never run.

    `default_task` is for a folder that sentence-transformers did not save.
    """
    with patch.object(Transformer, "_load_model", return_value=skeleton):
        if default_task:
            untrusted = {f"{part}_kwargs": {"trust_remote_code": False} for part in ("processor", "config")}
            return Transformer(str(folder), transformer_task=default_task, **untrusted)
        return Transformer.load(str(folder), local_files_only=True)


def pooling(folder: Path, path: str | None, width: int) -> Any:
    return (
        Pooling.load(str(folder), subfolder=path, local_files_only=True) if path else Pooling(width, "mean")
    )


def dense_without_weights(folder: Path, path: str) -> Any:
    with patch.object(Dense, "load_torch_weights", lambda model, **_: model):
        return Dense.load(str(folder), subfolder=path, local_files_only=True)
