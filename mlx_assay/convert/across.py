"""What a conversion needs before it is planned, when it spans machines or outgrows the disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_assay.checkpoint.source import Source
from mlx_assay.convert.options import Options
from mlx_assay.distributed.ranks import Ranks, launched
from mlx_assay.errors import InputError


@contextmanager
def prepared(
    source: str | Path, revision: str | None, options: Options, *, stream: bool
) -> Iterator[tuple[str | Path | Source, str | None, Ranks]]:
    """The source and revision to plan from, and the ranks that share the work."""
    with launched("convert") as ranks:
        if ranks.size > 1 and (options.method != "rtn" or options.has_budget):
            raise InputError(
                "Calibration and budgets take the layers in order, so ranks cannot share them. "
                "Run this on one machine, with --stream if the source does not fit its disk."
            )
        if not stream:
            yield source, revision, ranks
            return
        from mlx_assay.checkpoint.streamed import streamed_source

        with streamed_source(source, revision) as opened:
            yield opened, None, ranks
