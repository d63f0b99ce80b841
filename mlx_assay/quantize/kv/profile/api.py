"""Measure a model's KV cache at every width, and store the best setting for a budget in its folder."""

import hashlib
import os
from dataclasses import asdict, replace
from importlib.resources import files
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.config import context_length
from mlx_assay.checkpoint.text import read_text
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.disk import user_path, write_whole, written_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice, progress
from mlx_assay.macos import awake, wired
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.quantize.kv import Setting, make_cache
from mlx_assay.quantize.kv.profile.loss import FIRST_GROUP_ENDS, FloatRun, stock_cache
from mlx_assay.quantize.kv.profile.results import LayerLoss, Profile, WidthLoss, plot, read_profile
from mlx_assay.quantize.kv.profile.search import (
    DEFAULT_MAX_KL,
    PROBE_BITS,
    SIDES,
    Budget,
    Candidate,
    Lane,
    Search,
    Sizes,
)
from mlx_assay.quantize.kv.setting import FLOAT_BITS, PLOT, PROFILE, float_dtype
from mlx_assay.quantize.width import AFFINE_BITS

__all__ = ["Profile", "profile", "read_profile"]

_FEWEST_TOKENS, _MOST_TOKENS = 128, 131072
# Not one of the texts that `verify` scores.
_BUILT_IN_TEXT = files("mlx_assay.quantize.calibration") / "texts" / "prose.txt"
_DEFAULT_CONTEXT = 2048
_SNAPSHOTS = 2
_CONTEXT_BINS = 8
_FLOATS = Setting((FLOAT_BITS,), (FLOAT_BITS,))


@awake()
@wired()
def profile(
    folder: str | Path,
    *,
    bits: int | None = None,
    max_kl: float | None = None,
    max_size: int | str | None = None,
    context: int | None = None,
    text: str | Path | None = None,
    tokens: int = 1024,
    trust_remote_code: bool = False,
) -> Profile:
    """Write `kv-profile.json` and its plot into the folder. The options are the flags of `kv profile`."""
    budget = Budget(bits=bits, max_kl=max_kl, max_size=max_size, context=context)
    folder = user_path(folder)
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is not a folder that can be written to. Give one that `convert` made.")
    checkpoint = open_checkpoint(folder)
    ids = _text_ids(checkpoint, text, tokens, trust_remote_code)
    model, dtype = tune_for_device(lazy_model(checkpoint)), float_dtype(checkpoint)
    context = context or max(len(ids), _DEFAULT_CONTEXT)
    sizes = Sizes.of(model, dtype, context)
    if not sizes.lanes:
        raise InputError("This model's caches are all recurrent or composite, so none can be quantized.")
    max_bytes, max_kl = budget.max_bytes(sizes), DEFAULT_MAX_KL if max_kl is None else max_kl

    notice(f"Reading {len(ids):,} tokens on a float cache")
    meter = _Meter(FloatRun(model, ids, _SNAPSHOTS), sizes, dtype)
    widths, sensitivity = meter.widths(), meter.sensitivity()
    notice("Choosing a setting")
    search = Search(sizes, meter.base, sensitivity, meter.run.probe, meter.candidate)
    uniform = [
        *(meter.candidate(meter.uniform(bits)) for bits in AFFINE_BITS),
        Candidate(_FLOATS, sizes.total(None), 0),
    ]
    best = search.within_bytes(max_bytes, uniform) if max_bytes else search.within_kl(max_kl, uniform)

    runnable = [(width.bits, width.stock_kl) for width in widths[::-1] if width.stock_kl is not None]
    by_layer: dict[int, dict[str, float]] = {}
    for lane, kl in sensitivity.items():
        by_layer.setdefault(lane.layer, {})[lane.side] = kl
    result = Profile(
        setting=asdict(best.setting),
        kl=best.kl,
        by_context=meter.by_context(best.setting),
        context=context,
        bytes=best.bytes,
        float_bytes=sizes.total(None),
        max_kl=max_kl,
        max_bytes=max_bytes,
        stock_bits=min((bits for bits, _ in takewhile(lambda row: row[1] <= max_kl, runnable)), default=None),
        stock_group_size=meter.stock_group,
        tokens=len(ids),
        text_sha256=hashlib.sha256(str(ids).encode()).hexdigest(),
        contexts=[int(part[-1]) + 1 for part in meter.bins(meter.run.positions)],
        widths=widths,
        layers=[LayerLoss(layer=layer, **sides) for layer, sides in by_layer.items()],
    )
    with written_whole(folder / PLOT) as picture:
        plot(result, picture)
    write_whole(folder / PROFILE, result.model_dump_json(indent=2) + "\n")
    return result


class _Meter:
    """Measurements against one float run. Each setting reads the whole text once."""

    def __init__(self, run: FloatRun, sizes: Sizes, dtype: str) -> None:
        self.run, self.sizes, self.dtype = run, sizes, dtype
        self.stock_group = 32 if any(lane.size % 64 for lane in sizes.lanes) else 64
        keys_alone = Setting((PROBE_BITS,), (FLOAT_BITS,), dtype=dtype)
        self.base = min((replace(keys_alone, rotate_keys=on) for on in (False, True)), key=run.probe)
        self._measured = {_FLOATS: np.zeros(len(run.positions))}

    def uniform(self, bits: int) -> Setting:
        return replace(self.base, keys=(bits,), values=(bits,))

    def candidate(self, setting: Setting) -> Candidate:
        return Candidate(setting, self.sizes.total(setting), _later_half(self._kl(setting)))

    def bins(self, by_position: np.ndarray) -> list[np.ndarray]:
        return np.array_split(by_position[self.run.positions >= FIRST_GROUP_ENDS], _CONTEXT_BINS)

    def by_context(self, setting: Setting) -> list[float]:
        return [float(part.mean()) for part in self.bins(self._kl(setting))]

    def widths(self) -> list[WidthLoss]:
        rows = []
        with progress("Measuring each width", len(AFFINE_BITS)) as advance:
            for bits in AFFINE_BITS:
                setting, nbytes, kl = self.candidate(self.uniform(bits))
                stock = stock_cache(self.run.model, bits, self.stock_group, self.dtype)
                row = WidthLoss(
                    bits=bits,
                    bytes=nbytes,
                    kl=kl,
                    by_context=self.by_context(setting),
                    keys=self.run.probe(replace(setting, values=(FLOAT_BITS,))),
                    values=self.run.probe(replace(setting, keys=(FLOAT_BITS,))),
                    stock_kl=None if stock is None else _later_half(self.run.compare(stock)[0]),
                )
                rows.append(row)
                advance(1)
        return rows

    def sensitivity(self) -> dict[Lane, float]:
        losses = {}
        with progress("Measuring each layer", len(self.sizes.lanes)) as advance:
            for lane in self.sizes.lanes:
                widths: dict[str, Any] = dict.fromkeys(SIDES, (FLOAT_BITS,) * self.sizes.layers)
                widths[lane.side] = tuple(
                    PROBE_BITS if layer == lane.layer else FLOAT_BITS for layer in range(self.sizes.layers)
                )
                # Without a dtype, so that rounding the other layers to 16 bits does not drown this one.
                losses[lane] = self.run.probe(replace(self.base, dtype=None, **widths))
                advance(1)
        return losses

    def _kl(self, setting: Setting) -> np.ndarray:
        if setting not in self._measured:
            self._measured[setting] = self.run.compare(make_cache(self.run.model, setting))[0]
        return self._measured[setting]


def _later_half(kl: np.ndarray) -> float:
    """Early tokens have little that is quantized behind them, and would flatter the mean."""
    return float(kl[len(kl) // 2 :].mean())


def _text_ids(checkpoint: Checkpoint, text: str | Path | None, tokens: int, trusted: bool) -> list[int]:
    if not _FEWEST_TOKENS <= tokens <= _MOST_TOKENS:
        raise InputError(f"--tokens cannot be {tokens}. Give from {_FEWEST_TOKENS} to {_MOST_TOKENS:,}.")
    if (trained := context_length(checkpoint.config)) < _FEWEST_TOKENS:
        raise InputError(f"This model reads {trained} tokens at most, too few for its cache to be quantized.")
    tokens = min(tokens, trained)
    whole = read_text(user_path(text)) if text else _BUILT_IN_TEXT.read_text(encoding="utf-8")
    tokenizer = load_tokenizer(checkpoint.folder(), trust_remote_code=trusted)
    # Tokenizing takes a hundred times a text's size in memory.
    ids = tokenizer.encode(whole[: 20 * tokens], verbose=False)[:tokens]
    if len(ids) < _FEWEST_TOKENS or not whole.strip():
        raise InputError(f"{text} has too little text to measure. Give a thousand words or more.")
    if len(ids) < tokens:
        notice(f"Note: the text has only {len(ids):,} tokens. Give a longer one with --text to measure more.")
    return ids
