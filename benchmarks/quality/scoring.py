"""KL against the source, of weights put into transformers' own model. No code of ours runs a model here."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, load_model
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 512


class Scorer:
    """For families whose tensors have the same names in MLX and in transformers, such as Llama."""

    def __init__(self, source: Path, text: Path, windows: int = 8) -> None:
        ids = AutoTokenizer.from_pretrained(source)(text.read_text(encoding="utf-8"), verbose=False).input_ids
        step = len(ids) // windows
        self._windows = torch.tensor([ids[i * step : i * step + LENGTH] for i in range(windows)])
        self._model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
        self._parameters = dict(self._model.named_parameters())
        self.names = list(self._parameters)
        self.weights = sum(weight.numel() for weight in self._parameters.values())
        self._expected = [self._predict(window) for window in self._windows]

    def kl(self, weights: dict[str, torch.Tensor]) -> float:
        """In nats a token."""
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name])
        pairs = zip(self._expected, map(self._predict, self._windows), strict=True)
        return sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(self._windows)

    def _predict(self, window: torch.Tensor) -> torch.Tensor:
        return self._model(window[None]).logits[0].log_softmax(-1)


def folder_weights(folder: Path) -> tuple[dict[str, torch.Tensor], int]:
    """What stock mlx-lm reads from a folder, expanded exactly, and the bytes of its weight files."""
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    arrays = tree_flatten(dequantize_model(model).parameters())
    size = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays}, size
