import numpy as np

def apply(
    packed: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    group_size: int,
    bits: int,
    inputs: int,
    out: np.ndarray,
    x: np.ndarray = ...,
    /,
) -> None: ...
