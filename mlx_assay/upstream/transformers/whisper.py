"""Whisper's word times, from the two private functions with which transformers finds them.

Its public call takes them only from its own `generate`, under eager attention in every layer.
"""

import numpy as np
import torch
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

_FILTER_WIDTH, _SECONDS_A_FRAME = 7, 0.02


def token_times(attention: torch.Tensor, prompt: int) -> np.ndarray:
    """When each token of a transcript starts, and then when the last one ends, as OpenAI's code finds it.

    `attention` is `[alignment heads, tokens, frames]`, for `prompt` tokens, the transcript and the end token.
    """
    spread, mean = torch.std_mean(attention, dim=1, keepdim=True, correction=0)
    matrix = _median_filter(((attention - mean) / spread).nan_to_num(), _FILTER_WIDTH).mean(0)
    tokens, frames = _dynamic_time_warping(-matrix[prompt - 1 : -1].cpu().double().numpy())
    return frames[np.diff(tokens, prepend=-1) > 0] * _SECONDS_A_FRAME
