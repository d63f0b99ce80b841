"""Open a folder as a user of mlx-lm does. Only the worker imports this."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import load
from mlx_lm.utils import load_model

from mlx_assay.inputs import Inputs
from mlx_assay.runtimes.layers import LoadedFolder
from mlx_assay.runtimes.messages import Open, Opened


def open_folder(request: Open, trusted: bool) -> tuple[LoadedFolder, Opened]:
    def model_alone() -> nn.Module:
        return load_model(request.folder, lazy=True, trust_remote_code=trusted)[0]

    if request.text is None:
        return LoadedFolder(model_alone(), model_alone, _logits), Opened(None, None)
    trust = {"trust_remote_code": trusted}
    model, tokenizer, *_ = load(str(request.folder), trust, lazy=True, trust_remote_code=trusted)
    ids = tokenizer.encode(request.text, add_special_tokens=False)
    return LoadedFolder(model, model_alone, _logits), Opened(ids, None)


def _logits(model: nn.Module, inputs: Inputs) -> mx.array:
    return model(mx.array(inputs["input_ids"]))
