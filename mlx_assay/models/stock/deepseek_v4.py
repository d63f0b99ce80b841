"""DeepSeek-V4: mlx-vlm's prefill is right, and its cached decoding is not."""

from collections.abc import Iterator

import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes

_OVERLAPPING_RATIO = 4


def mend_model(model: nn.Module) -> None:
    from mlx_assay.upstream.mlx_vlm.compressor import overlap_across_calls

    overlap_across_calls(model)


def deviations(config: Config) -> Iterator[Deviation]:
    # Where a config lists no ratios, mlx-vlm's default has this one.
    if _OVERLAPPING_RATIO in (config.get("compress_ratios") or [_OVERLAPPING_RATIO]):
        words = "leaves the window before out of each compressed key that it makes while decoding"
        yield Deviation("compressed-overlap", "mlx-vlm", words)


FIXES = Fixes(mend_model=mend_model, deviations=deviations)
