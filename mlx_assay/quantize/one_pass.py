"""`--effort low`: plain GPTQ with the grid search, on the Hessians of a single forward pass of the source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.effort import Effort
from mlx_assay.quantize.calibration.matmuls import Group, Interceptor, Matmul, multiply, narrowed
from mlx_assay.quantize.calibration.target import Rounded, Target
from mlx_assay.quantize.gptq import round_weights
from mlx_assay.quantize.hessian import INPUT_DAMPING, Hessian


@contextmanager
def quantized_afterwards(
    block: torch.nn.Module,
    targets: Sequence[Target],
    effort: Effort,
    keep: Callable[[Target, list[Rounded]], None],
) -> Iterator[None]:
    """Watch what a loaded block multiplies by the targets, and round them when it has seen every batch."""
    by_name = {target.name: target for target in targets if target.width}
    leads: dict[Group, Group] = {}
    """The first product that takes the same inputs. Its Hessian serves them all."""
    hessians: dict[Group, Hessian] = {}
    last: tuple[Tensor, int, Group] | None = None

    def watch(matmul: Matmul, inputs: Tensor) -> Tensor:
        nonlocal last
        if names := matmul.rows.keys() & by_name:
            experts, _, columns = by_name[names.pop()].shape
            lead = last[2] if last and last[0] is inputs and last[1] == experts else matmul.group
            last = inputs, experts, lead
            if leads.setdefault(matmul.group, lead) == matmul.group:
                if matmul.group not in hessians:
                    hessians[matmul.group] = Hessian.empty(experts, 1, columns, inputs.device)
                hessians[matmul.group].add(matmul.expert, narrowed(inputs.flatten(0, -2)))
        return multiply(inputs, matmul.exact)

    with closing(Interceptor(block, targets)) as interceptor:
        interceptor.handler = watch
        yield
    while hessians:
        lead, hessian = hessians.popitem()
        names = [name for group in leads if leads[group] == lead for name in group if name in by_name]
        results: dict[str, list[Rounded]] = {name: [] for name in names}
        for experts in hessian.slabs(by_name[names[0]].shape[1]):
            cholesky = None
            for target in (by_name[name] for name in names):
                assert target.width
                if not cholesky or cholesky.group_size != target.width.group_size:
                    cholesky = hessian.cholesky(experts, INPUT_DAMPING, target.width.group_size)
                weights = target.read(experts, hessian.sums.device)
                results[target.name].append(
                    round_weights(weights, cholesky, None, target.width, target.dtype, effort)
                )
        for name in names:
            keep(by_name[name], results[name])
