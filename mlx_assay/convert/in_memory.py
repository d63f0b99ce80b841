"""Carry out a Job into a loaded model, with no folder."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.nn as nn
import numpy as np

from mlx_assay.convert.encode import encode, pieces
from mlx_assay.convert.job import Job
from mlx_assay.convert.writer import thread_count
from mlx_assay.models.arrays import to_mlx
from mlx_assay.models.load import assemble
from mlx_assay.progress import progress


def converted_model(job: Job) -> nn.Module:
    """The model that the job's folder would load as."""
    job.checkpoint.download()
    weights = {}
    with ThreadPoolExecutor(thread_count()) as pool, progress("Converting", job.plan.parameters) as advance:
        for tensor in job.plan.tensors:
            encoded = list(pool.map(partial(encode, weights=job.weights), pieces(tensor)))
            for stored, parts in zip(tensor.stored, zip(*encoded, strict=True), strict=True):
                weights[stored.name] = to_mlx(np.concatenate(parts, axis=None).reshape(stored.shape))
            advance(tensor.size)
    return assemble(job.plan.config, weights, sanitize=False)
