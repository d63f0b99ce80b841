"""For a folder that loses much: the commands that would make a better one, each with its size and KL."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import NO_ADAPTER, Options
from mlx_assay.convert.plan import Plan, file_bytes
from mlx_assay.convert.record import RECORD
from mlx_assay.errors import InputError
from mlx_assay.log import logger, progress
from mlx_assay.quantize.calibration.effort import FITTED
from mlx_assay.quantize.width import AFFINE_BITS
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.causes import Cause, Sample, find_causes, rounding, rounding_by
from mlx_assay.verify.harness.streamed import Read
from mlx_assay.verify.report.schema import GRADES, Advice, LossShare
from mlx_assay.verify.weights.audit import is_calibrated

_GOOD = GRADES["good"]
_SEARCH_TOKENS, _TRIAL_TOKENS = 160, 384
# What `--effort low` leaves of plain rounding's KL. docs/choosing.md has the models that this comes from.
_LEFT_BY_CALIBRATION = 0.27
# A prediction is rough, so it aims below the grade's edge, and below half of the folder's KL.
_MARGIN = 0.85
# A command with one rule more must save this share of the bytes.
_COST_OF_A_RULE = 0.02


class Mix(NamedTuple):
    """A width for each cause, and the KL that rounding to them is expected to give."""

    bits: tuple[int, ...]
    kl: float
    cost: float


def advise(context: Context, added_by_dtype: float) -> tuple[list[LossShare], list[Advice]]:
    """`added_by_dtype` is the KL of running in the folder's dtype, which no width would lessen."""
    with progress("Finding where the loss comes from, and trying other widths", 2) as advance:
        adviser = _Adviser(context, added_by_dtype)
        advance(1)
        try:
            return adviser.shares(), adviser.commands()
        except InputError:
            logger.debug("The source cannot be planned again:", exc_info=True)
            return adviser.shares(), []


class _Adviser:
    def __init__(self, context: Context, added: float) -> None:
        self.context, self.added = context, added
        self.kl = context.as_run.kl if context.as_run else math.inf
        recorded = context.pair.folder.json(RECORD).get("options")
        self.recorded = recorded if isinstance(recorded, dict) else {}
        self.is_calibrated = self.recorded.get("method") == "calibrated"
        self.needs_float32 = not added < min(_GOOD / 2, self.kl / 4)
        self.correction = 1.0
        self.floor = 0 if self.needs_float32 else added

        read: Read = context.read
        # Another tool's calibration may have rescaled the weights, which then do not mix with the source's.
        if not self.recorded and is_calibrated(context.pair, context.parameters, context.matches):
            read = rounding(
                context, {name: each.width for name, each in context.parameters.items()}, context.dtype
            )
        search = Sample(context, _SEARCH_TOKENS)
        if self.needs_float32:
            # The stock run is mostly the dtype's noise, so it cannot scale a sample to the whole text.
            self.trial = Sample(context, len(context.probes.windows) * len(context.probes.windows[0].ids))
            search = Sample(context, _TRIAL_TOKENS)
        else:
            self.trial = Sample(context, _TRIAL_TOKENS)
        is_known = read == context.read and not self.needs_float32
        start = max(search.as_run() - self.floor, 0) if is_known else search.kl(read)
        is_entangled = self.is_calibrated and self.recorded.get("effort") != "low"
        causes, scale = find_causes(search, read, start, is_entangled=is_entangled), self._scale(search)
        self.causes = [cause._replace(kl=cause.kl * scale) for cause in causes]

    def _scale(self, sample: Sample) -> float:
        """From a sample's KL to the whole text's, as the folder's own two figures stand to each other."""
        own = 0 if self.needs_float32 else sample.as_run() - self.floor
        return (self.kl - self.floor) / own if own > 0 else 1

    def shares(self) -> list[LossShare]:
        parts = [(cause.words, cause.kl, cause.names) for cause in self.causes if cause.names]
        if self.needs_float32 and math.isfinite(self.added):
            parts.append((f"running in {self.context.dtype.name}", self.added, []))
        total = sum(kl for _, kl, _ in parts)
        return [
            LossShare(name=words, share=kl / total, modules=_patterns(names))
            for words, kl, names in sorted(parts, key=lambda part: -part[1])
            if 0 < total < math.inf
        ]

    def commands(self) -> list[Advice]:
        """Those that reach `good` come first, the smallest before the others."""
        # A merge chooses its own dtypes, and its flags would name a local file.
        if self.recorded.get("adapter") not in (None, NO_ADAPTER):
            return []
        mixes, halved = self._mixes(), _MARGIN * self.kl / 2
        good = min(_MARGIN * _GOOD, halved)
        left = 1 if self.is_calibrated else _LEFT_BY_CALIBRATION
        found = [] if self.is_calibrated else self._measured(mixes, good)
        aims = (halved if math.isfinite(halved) else 4 * good, good)
        for mix in {self._smallest(self._steady(mixes), (most - self.floor) / left) for most in aims}:
            if mix:
                effort = self.recorded.get("effort") if self.is_calibrated else "low"
                options = replace(self._options(mix), method="calibrated", effort=effort)
                kl = left * self._corrected(mix)
                found.append(self._advice(options, self._plan(options), kl, is_estimate=True))
        unique = {tuple(each.flags): each for each in found if each.kl < self.kl}
        return sorted(unique.values(), key=lambda each: (each.kl > min(_GOOD, self.kl / 2), each.bytes))

    def _measured(self, mixes: list[Mix], most: float) -> list[Advice]:
        """Plain rounding. If the first try does not halve the KL, a second aims lower."""
        for _ in range(2):
            mix = self._smallest(mixes, most - self.floor) or mixes[-1]
            plan = self._plan(options := self._options(mix))
            if (kl := self._tried(plan)) is None:
                return []
            advice = self._advice(options, plan, kl, is_estimate=False)
            self.correction = kl / mix.kl if mix.kl and math.isfinite(kl) else 1
            if advice.kl <= _MARGIN * self.kl / 2 or mix is mixes[-1]:
                break
            most = self.floor + _MARGIN * mix.kl * (most - self.floor) / (advice.kl - self.floor)
        return [advice] if math.isfinite(advice.kl) else []

    def _tried(self, plan: Plan) -> float | None:
        """The KL of plain rounding to the plan's widths. None if the plan has other names than the folder."""
        planned = {tensor.name for tensor in plan.tensors}
        if not self.context.parameters.keys() & planned >= set(self.causes[-1].names):
            return None
        return self.trial.kl(rounding_by(self.context, plan)) * self._scale(self.trial)

    def _corrected(self, mix: Mix) -> float:
        """What is left once a large cause is gone was found on few tokens, so the trial corrects it.

        The trial had other widths, and so counts half. One of its own would cost too much time.
        """
        known = mix.kl / (sum(cause.kl for cause in self.causes) or 1)
        return mix.kl * self.correction ** ((1 - min(known, 1)) / 2)

    def _mixes(self) -> list[Mix]:
        """Rounding's KL goes with the square of the grid's step. No cause gets fewer bits than it has."""
        choices = [self._choices(cause) for cause in self.causes]
        mixes = []
        for chosen in product(*choices):
            bits, kls, sizes = zip(*chosen, strict=True)
            rules = sum(each != bits[-1] for each in bits)
            mixes.append(Mix(bits, sum(kls), sum(sizes) * (1 + _COST_OF_A_RULE * rules)))
        return mixes

    def _choices(self, cause: Cause) -> list[tuple[int, float, float]]:
        parameters = [self.context.parameters[name] for name in cause.names]
        sized = [(math.prod(each.shape), each.width.bits) for each in parameters if each.width]
        if not sized:
            return [(bits, 0, 0) for bits in AFFINE_BITS]
        count = sum(size for size, _ in sized)
        # A budget gives few bits where they cost little, so the narrowest weights must not outweigh the rest.
        noise = math.prod(self._noise(bits) ** (size / count) for size, bits in sized)
        fewest = sum(size * bits for size, bits in sized) / count
        return [
            (bits, cause.kl * self._noise(bits) / noise, count * (bits + 0.5))
            for bits in AFFINE_BITS
            if bits >= fewest
        ]

    def _noise(self, bits: int) -> float:
        return (FITTED[bits] if self.is_calibrated else 1) / (2**bits - 1) ** 2

    def _steady(self, mixes: list[Mix]) -> list[Mix]:
        """What calibration does for a few modules that cause most of the loss cannot be foreseen."""
        total = sum(cause.kl for cause in self.causes)
        unsure = [
            at
            for at, cause in enumerate(self.causes)
            if cause.rules and cause.rules != ["attention"] and cause.kl > 2 * total / 3
        ]
        return [mix for mix in mixes if all(mix.bits[at] == AFFINE_BITS[-1] for at in unsure)]

    @staticmethod
    def _smallest(mixes: list[Mix], most: float) -> Mix | None:
        return min((mix for mix in mixes if mix.kl <= most), key=lambda mix: mix.cost, default=None)

    def _options(self, mix: Mix) -> Options:
        *own, usual = mix.bits
        # The last rule that matches wins, so single modules come after attention.
        widths = dict(zip(map(tuple, (cause.rules for cause in self.causes)), own, strict=False))
        attention = widths.get(("attention",), usual)
        rules = [
            f"{glob}={bits}"
            for globs, bits in reversed(widths.items())
            for glob in globs
            if bits != usual or ("." in glob and bits != attention)
        ]
        kept = recorded_options(self.context).unquantized()
        dtype = "float32" if self.needs_float32 else kept.dtype
        group_size = self.recorded.get("group_size") if self.recorded.get("mode") == "affine" else None
        return replace(kept, bits=usual, group_size=group_size, rules=tuple(rules), dtype=dtype)

    def _plan(self, options: Options) -> Plan:
        return plan_job(self.context.pair.files, None, options).plan

    def _advice(self, options: Options, plan: Plan, kl: float, *, is_estimate: bool) -> Advice:
        size = file_bytes(plan)
        return Advice(flags=options.as_flags(), kl=kl + self.floor, bytes=size, estimated=is_estimate)


def recorded_options(context: Context) -> Options:
    """The options that the folder was made with. Another tool's has only the defaults."""
    recorded = context.pair.folder.json(RECORD).get("options")
    try:
        # A record may have been downloaded, so only the command's flag grants trust.
        return replace(Options(**recorded or {}), trust_remote_code=context.options.trust_remote_code)
    except TypeError as error:
        raise InputError(f"{RECORD} has options that this version does not know.") from error


def _patterns(names: list[str]) -> list[str]:
    """Modules that differ only in their layer's number are given once."""
    modules: dict[str, list[str]] = {}
    for name in names:
        module = name.removesuffix(".weight")
        modules.setdefault(
            ".".join("*" if part.isdigit() else part for part in module.split(".")), []
        ).append(module)
    return [found[0] if len(found) == 1 else pattern for pattern, found in modules.items()]
