"""Weight and KV-cache quantization, with one file for each method or idea.

- `width`: how MLX stores a quantized weight.
- `rtn`: round to nearest, the default.
- `calibrate`: the calibrated method, built from `hessian`, `fisher`, `gptq` and `admm`.
- `sensitivity` and `allocation`: mixed precision within a budget.
- `basis/`: the changes of basis of `--effort high`.
- `calibration/`: the text and the machinery that runs the source.
- `kv/`: quantized KV caches.
"""
