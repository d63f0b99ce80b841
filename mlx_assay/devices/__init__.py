"""Use a GPU only for work that it has been seen to do as the CPU does. docs/devices.md is the manual.

`trust.py` runs self-checks and remembers their outcomes. The `mlx_` files are about MLX's GPU, and the
`torch_` files about PyTorch's. A check that needs a higher package's functions is defined in that package.
"""
