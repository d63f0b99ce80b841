import numpy as np

def search(
    weights: np.ndarray,
    shares: np.ndarray,
    costs: np.ndarray,
    clips: np.ndarray,
    group_size: int,
    finalists: int,
    top_code: float,
    epsilon: float,
    least: float,
    codes: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    part: int,
    parts: int,
    /,
) -> None: ...
