"""Measure a model's KV cache at every width, and store the best setting for a budget in its folder."""

import hashlib
import math
import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.config import context_length
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.disk import user_path, write_whole, written_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice, progress
from mlx_assay.macos import awake, wired
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.models.registry import refuse_other_task
from mlx_assay.quantize.kv import Setting, make_cache
from mlx_assay.quantize.kv.layers import quantize_cache
from mlx_assay.quantize.kv.profile.loss import STEP, FloatRun, rounded_as_stock, stock_can_quantize
from mlx_assay.quantize.kv.profile.results import LayerLoss, Profile, TextLoss, WidthLoss, plot, read_profile
from mlx_assay.quantize.kv.profile.samples import Passage, check_tokens, samples
from mlx_assay.quantize.kv.profile.search import (
    DEFAULT_MAX_KL,
    PROBE_BITS,
    SIDES,
    USUAL_MARGIN,
    Budget,
    Lane,
    Search,
    Sizes,
    kl_bound,
)
from mlx_assay.quantize.kv.setting import FLOAT_BITS, PLOT, PROFILE, float_dtype
from mlx_assay.quantize.width import AFFINE_BITS

__all__ = ["Profile", "profile", "read_profile"]

_DEFAULT_CONTEXT = 2048
_CONTEXT_BINS = 6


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
    check_tokens(tokens)
    folder = user_path(folder)
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is not a folder that can be written to. Give one that `convert` made.")
    checkpoint = open_checkpoint(folder)
    refuse_other_task(checkpoint, "has no KV cache to quantize")
    tokenizer = load_tokenizer(checkpoint.folder(), trust_remote_code=trust_remote_code)
    trained = context_length(checkpoint.config)
    to_choose, to_confirm = samples(tokenizer, tokens, trained, user_path(text) if text else None)
    tokens = len(to_choose[0].ids)
    model, dtype = tune_for_device(lazy_model(checkpoint)), float_dtype(checkpoint)
    context = context or max(tokens, _DEFAULT_CONTEXT)
    sizes = Sizes.of(model, dtype, context)
    if not sizes.lanes:
        raise InputError("This model's caches are all recurrent or composite, so none can be quantized.")
    max_bytes, max_kl = budget.max_bytes(sizes), DEFAULT_MAX_KL if max_kl is None else max_kl

    notice(f"Reading {len(to_choose) + len(to_confirm)} texts of {tokens:,} tokens on a float cache")
    choosing, confirming = (_Meter(model, texts, dtype) for texts in (to_choose, to_confirm))
    base, widths, sensitivity = _survey(choosing, sizes)
    notice("Choosing a setting, and confirming it on the other texts")
    search = Search(sizes, base, tokens, sensitivity, choosing.long_probe)
    if max_bytes:
        best = search.within_bytes(max_bytes)
    else:
        by_width = {width.bits: width.kl for width in widths}
        best = search.within_kl(max_kl, by_width, choosing.bound, confirming.bound)
    by_layer: dict[int, dict[str, float]] = {}
    for lane, kl in sensitivity.items():
        by_layer.setdefault(lane.layer, {})[lane.side] = kl
    losses = confirming.by_text(best)
    worst = max(losses, key=lambda loss: loss.kl)
    result = Profile(
        setting=asdict(best),
        kl=worst.kl,
        kl_bound=confirming.bound(best),
        by_context=worst.by_context,
        texts=losses,
        context=context,
        bytes=sizes.total(best),
        float_bytes=sizes.total(None),
        max_kl=max_kl,
        max_bytes=max_bytes,
        stock_bits=_safe_in_stock(confirming, widths, max_kl, _stock_group(sizes)),
        stock_group_size=_stock_group(sizes),
        tokens=tokens,
        text_sha256=hashlib.sha256(str([text.ids for text in to_choose + to_confirm]).encode()).hexdigest(),
        contexts=[int(part[-1]) + 1 for part in _bins(confirming.run.positions)],
        widths=widths,
        layers=[LayerLoss(layer=layer, **sides) for layer, sides in by_layer.items()],
    )
    with written_whole(folder / PLOT) as picture:
        plot(result, picture)
    write_whole(folder / PROFILE, result.model_dump_json(indent=2) + "\n")
    return result


class _Meter:
    """Measurements on one set of texts. None is made twice."""

    def __init__(self, model: nn.Module, texts: list[Passage], dtype: str) -> None:
        self.model, self.texts, self.dtype = model, texts, dtype
        self.run = FloatRun(model, [text.ids for text in texts], for_profile=True)
        self._probed: dict[tuple[Setting, int], float] = {}
        self._measured: dict[Setting, np.ndarray] = {}

    def probe(self, setting: Setting, tokens: int = STEP // 2) -> float:
        if (setting, tokens) not in self._probed:
            quantized = partial(quantize_cache, self.model, setting=setting)
            self._probed[setting, tokens] = self.run.probe(quantized, tokens)
        return self._probed[setting, tokens]

    def long_probe(self, setting: Setting) -> float:
        """Over a whole group, as the tokens in floats come and go."""
        return self.probe(setting, STEP)

    def as_stock(self, caches: list[Any], bits: int, group_size: int) -> list[Any]:
        return rounded_as_stock(caches, bits, group_size, self.dtype)

    def bound(self, setting: Setting) -> float:
        return self.bound_of(self._kl(setting))

    def bound_of(self, kl: np.ndarray) -> float:
        """The second half of the texts is a doubling past their second quarter."""
        late, early = kl[:, self._is_late], kl[:, ~self._is_late]
        return kl_bound(late.mean(1), late.mean() / early.mean() if early.any() else math.inf)

    def by_text(self, setting: Setting) -> list[TextLoss]:
        return [
            TextLoss(name=name, kl=kl[self._is_late].mean(), by_context=[part.mean() for part in _bins(kl)])
            for (name, _), kl in zip(self.texts, self._kl(setting).astype(float), strict=True)
        ]

    @property
    def _is_late(self) -> np.ndarray:
        """Early tokens have little that is quantized behind them, and would flatter the mean."""
        return self.run.positions >= len(self.texts[0].ids) // 2

    def _kl(self, setting: Setting) -> np.ndarray:
        if setting.is_floats:
            return np.zeros((len(self.texts), len(self.run.positions)))
        if setting not in self._measured:
            self._measured[setting] = self.run.compare(make_cache(self.model, setting))[0]
        return self._measured[setting]


def _survey(meter: _Meter, sizes: Sizes) -> tuple[Setting, list[WidthLoss], dict[Lane, float]]:
    """By probes: whether keys are better rotated, the loss at each width, and the loss of each lane."""
    keys_alone = Setting((PROBE_BITS,), (FLOAT_BITS,), dtype=meter.dtype)
    base = min((replace(keys_alone, rotate_keys=on) for on in (False, True)), key=meter.probe)
    widths, sensitivity, group = [], {}, _stock_group(sizes)
    with progress("Measuring each width", len(AFFINE_BITS)) as advance:
        for bits in AFFINE_BITS:
            setting = replace(base, keys=(bits,), values=(bits,))
            as_stock = partial(meter.as_stock, bits=bits, group_size=group)
            row = WidthLoss(
                bits=bits,
                bytes=sizes.total(setting),
                kl=meter.probe(setting),
                keys=meter.probe(replace(setting, values=(FLOAT_BITS,))),
                values=meter.probe(replace(setting, keys=(FLOAT_BITS,))),
                stock_kl=meter.run.probe(as_stock) if stock_can_quantize(meter.model, bits, group) else None,
            )
            widths.append(row)
            advance(1)
    with progress("Measuring each layer", len(sizes.lanes)) as advance:
        for lane in sizes.lanes:
            sensitivity[lane] = meter.run.probe(partial(_one_lane, meter.model, base, lane))
            advance(1)
    return base, widths, sensitivity


def _one_lane(model: nn.Module, base: Setting, lane: Lane, caches: list[Any]) -> list[Any]:
    """Without a dtype, so that rounding the other layers to 16 bits does not drown this one."""
    widths: dict[str, Any] = dict.fromkeys(SIDES, (FLOAT_BITS,) * len(caches))
    widths[lane.side] = tuple(PROBE_BITS if at == lane.layer else FLOAT_BITS for at in range(len(caches)))
    return quantize_cache(model, caches, replace(base, dtype=None, **widths))


def _safe_in_stock(meter: _Meter, widths: list[WidthLoss], max_kl: float, group_size: int) -> int | None:
    """The narrowest width that the probes suggest and these texts confirm."""
    runnable = [(width.bits, width.stock_kl) for width in widths if width.stock_kl is not None]
    for bits, kl in runnable:
        if kl * (1 if bits == runnable[-1][0] else USUAL_MARGIN) <= max_kl:
            cache = meter.as_stock(make_cache(meter.model), bits, group_size)
            if meter.bound_of(meter.run.compare(cache)[0]) <= max_kl:
                return bits
    return None


def _stock_group(sizes: Sizes) -> int:
    return 32 if any(lane.size % 64 for lane in sizes.lanes) else 64


def _bins(by_position: np.ndarray) -> list[np.ndarray]:
    return np.array_split(by_position, _CONTEXT_BINS)
