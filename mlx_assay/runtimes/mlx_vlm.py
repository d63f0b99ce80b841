"""Open a folder, prepare a picture or embed texts, as mlx-vlm's users do. Only the worker imports this."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm import apply_chat_template, load, utils

from mlx_assay.inputs import Inputs
from mlx_assay.runtimes.layers import LoadedFolder, run_streamed
from mlx_assay.runtimes.messages import Open, Opened, Retrieve, run_snippet
from mlx_assay.upstream.mlx_vlm.models import prompt_logits


def open_folder(request: Open, trusted: bool) -> tuple[LoadedFolder, Opened]:
    def model_alone() -> nn.Module:
        return utils.load_model(request.folder, lazy=True, trust_remote_code=trusted)

    model, processor = load(str(request.folder), lazy=True, trust_remote_code=trusted)
    tokenizer = getattr(processor, "tokenizer", processor)
    ids = None if request.text is None else tokenizer.encode(request.text, add_special_tokens=False)
    inputs = None
    if request.picture is not None:
        prepared = utils.prepare_inputs(
            processor,
            images=[request.picture],
            prompts=apply_chat_template(processor, model.config, request.question, num_images=1),
            image_token_index=getattr(model.config, "image_token_index", None),
            add_special_tokens=utils.should_add_special_tokens(model.config.model_type, processor),
        )
        inputs = {
            name: _in_numpy(value)
            for name, value in prepared.items()
            if name != "attention_mask" and value is not None
        }
    return LoadedFolder(model, model_alone, _logits), Opened(ids, inputs)


def answer(request: Retrieve) -> Iterator[np.ndarray]:
    def call(function: Any, arguments: tuple[Any, ...]) -> np.ndarray:
        return np.array(function(*arguments))

    for calls, cast in ((request.calls, None), (request.wide_calls, (("bfloat16", "float16"), "float32"))):
        if calls:
            opened = run_snippet(request.snippet)
            folder = LoadedFolder(opened["model"], lambda: run_snippet(request.snippet)["model"], _logits)
            passes = [partial(call, opened[request.function], arguments) for arguments in calls]
            yield from run_streamed(folder, cast, passes)


def _in_numpy(value: Any) -> Any:
    """One array where the items have one shape. A picture's slices need not."""
    if isinstance(value, str):
        return value
    try:
        return np.array(value)
    except ValueError:
        return [_in_numpy(item) for item in value]


def _logits(model: nn.Module, inputs: Inputs) -> mx.array:
    seen = {name: value for name, value in inputs.items() if name != "input_ids"}
    return prompt_logits(model, model.language_model, mx.array(inputs["input_ids"]), None, seen)
