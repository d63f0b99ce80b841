import numpy as np

def quantize(
    weights: np.ndarray,
    dtype: int,
    group_size: int,
    bits: int,
    packed: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    /,
) -> bool: ...
