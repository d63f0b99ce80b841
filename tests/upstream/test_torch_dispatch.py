"""What we assume about PyTorch's dispatch modes. A failure here means that PyTorch has changed."""

import torch

from mlx_assay.upstream.torch_dispatch import TorchDispatchMode, named_arguments, operation_name


def test_a_mode_sees_both_passes_by_name_and_can_be_entered_again():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view:
                seen.append((operation_name(func), *named_arguments(func, args, kwargs or {})))
            return func(*args, **kwargs or {})

    seen, watch = [], Watch()
    x, weight = torch.ones(2, 3, requires_grad=True), torch.ones(3, 3)
    with watch:
        y = x @ weight
    with watch:
        torch.autograd.grad(y, x, y)
    assert seen == [("mm", "self", "mat2")] * 2
