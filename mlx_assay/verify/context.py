"""What the checks share. Each part is computed when a check first asks for it, and only once."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.config import context_length
from mlx_assay.checkpoint.tokenizer import decoded_text, load_tokenizer
from mlx_assay.devices.mlx_gpu import uses_gpu
from mlx_assay.devices.torch_gpu import half_the_threads
from mlx_assay.errors import InputError
from mlx_assay.models.family import Deviation
from mlx_assay.models.registry import family_for
from mlx_assay.quantize.kv.profile.loss import KVLoss, kv_loss
from mlx_assay.reference.cache import ReferenceCache
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.files.changes import FileChanges, file_changes
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.harness.definition import DefinitionError
from mlx_assay.verify.harness.expected import Expected
from mlx_assay.verify.harness.measurements import Measurements, Twins
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, model_dtype
from mlx_assay.verify.harness.probes import (
    ProbeOptions,
    ProbeSet,
    ReferenceResults,
    choose_probes,
    run_reference,
)
from mlx_assay.verify.harness.scores import summarize
from mlx_assay.verify.harness.stock import StockRun
from mlx_assay.verify.harness.tolerance import RECURRENT_SLACK, Gap, gap, gap_apart_from_ties
from mlx_assay.verify.identity import is_copy
from mlx_assay.verify.report.schema import (
    FLOAT_MAX_KL,
    Advice,
    Loss,
    LossShare,
    Skill,
    VerifySettings,
    file_hashes,
)
from mlx_assay.verify.weights.audit import Match, audit
from mlx_assay.verify.weights.fit import fit_parameters

SMALL_WEIGHTS = 500_000_000


@dataclass
class Context:
    pair: ModelPair
    cache: ReferenceCache
    options: ProbeOptions
    settings: VerifySettings
    twins: Twins = field(default_factory=dict)
    """The folders of a set share it."""
    advice: list[Advice] = field(default_factory=list)
    """What a check has tested and found to pass, best first."""
    loss_shares: list[LossShare] = field(default_factory=list)
    behaviour: dict[str, Skill] | None = None
    _stock: StockRun | None = None

    def __post_init__(self) -> None:
        if self.options.audio:
            raise InputError("This model takes no sound. Leave out --audio.")

    @property
    def has_started(self) -> bool:
        return self._stock is not None

    def close(self) -> None:
        if self._stock:
            self._stock.close()
        # A set keeps each folder's context to its end, and these hold logits.
        for name in ("run", "stock"):
            vars(self).pop(name, None)

    # These need no forward pass.

    @cached_property
    def files(self) -> dict[str, str]:
        """The sha256 of each file that affects the model."""
        return file_hashes(self.pair.folder.source)

    @cached_property
    def changes(self) -> FileChanges:
        """The companion files whose bytes are not the source's."""
        return file_changes(self.pair.folder, self.pair.source.checkpoint)

    @cached_property
    def source_is_copy(self) -> bool:
        return is_copy(self.pair.source.checkpoint, self.pair.folder)

    @cached_property
    def fit(self) -> dict[str, Parameter] | Finding:
        """The folder's tensors as its model's parameters, or the reason why they do not fit."""
        return fit_parameters(self.pair)

    @property
    def fits(self) -> bool:
        return not isinstance(self.fit, Finding)

    @property
    def parameters(self) -> dict[str, Parameter]:
        assert not isinstance(self.fit, Finding), "this check needs tensors that fit the model"
        return self.fit

    @cached_property
    def dtype(self) -> np.dtype:
        return model_dtype(self.parameters)

    @property
    def is_quantized(self) -> bool:
        return any(parameter.width for parameter in self.parameters.values())

    @cached_property
    def deviations(self) -> list[Deviation]:
        """The known ways in which the stock runtime departs, within the context that the folder declares."""
        config = self.pair.folder.config
        known = family_for(config).deviations(config)
        return [found for found in known if found.from_tokens < context_length(config)]

    @property
    def max_kl(self) -> float:
        """The limit of the loss. By default, floats may lose far less than quantized weights."""
        is_lossy = self.is_quantized or any(found.chosen for found in self.deviations)
        return self.settings.max_kl if is_lossy or self.settings.has_own_limit else FLOAT_MAX_KL

    def read(self, name: str) -> mx.array:
        """The folder's value of a parameter, decoded to float32."""
        return self.parameters[name].array()

    @cached_property
    def matches(self) -> dict[str, Match]:
        """How far each parameter is from the source's."""
        return audit(self.pair, self.parameters)

    @property
    def worst_match(self) -> Match:
        return max(self.matches.values())

    @cached_property
    def tokenizer(self) -> Any:
        """The source's tokenizer, or None if it has none."""
        source = self.pair.source.checkpoint
        if not source.has_tokenizer:
            return None
        return load_tokenizer(source.folder(), trust_remote_code=self.options.trust_remote_code)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f"[{i}]" for i in ids) if self.tokenizer is None else decoded_text(self.tokenizer, ids)

    @cached_property
    def probes(self) -> ProbeSet:
        return choose_probes(self.pair, self.tokenizer, self.options)

    # These run the reference, the folder or both.

    @cached_property
    def expected(self) -> Expected:
        return Expected(
            self.pair.source.checkpoint, self.cache, self.options.trust_remote_code, self.pair.basis
        )

    @cached_property
    def reference(self) -> ReferenceResults:
        return run_reference(self.pair, self.probes, self.expected, self.options)

    def start_if_small(self, after: "Context | None" = None) -> None:
        """A small model's time goes mostly into imports and other checks, so its runtime starts at once.

        With a larger one it waits for PyTorch, which takes the most memory and every core.
        """
        if self.pair.weight_count <= SMALL_WEIGHTS:
            self._start_stock(after)

    def _start_stock(self, after: "Context | None" = None) -> None:
        if not self._stock and (runtime := self.pair.runtime):
            stock = StockRun(runtime, self.pair, self.probes, self.options, self.decode)
            stock.start(self.cache.draft(), after._stock if after else None)
            self._stock = stock

    def _start(self) -> StockRun | None:
        """Set the stock runtime to work, and run the reference."""
        self.start_if_small()
        with half_the_threads() if self._stock and not uses_gpu() else nullcontext():
            self.reference  # noqa: B018
        self._start_stock()
        return self._stock

    def stock_loss(self) -> float | None:
        """The highest of the KLs that the limit holds for. It takes the place of the checks."""
        if stock := self._start():
            stock.finish(self.reference)
        if not stock or stock.problem:
            return None
        loss = summarize(list(stock.scores.values()), math.inf)
        return (
            max([loss.kl, *(part.kl for part in loss.by_kind if part.name == "image")]) if loss else math.inf
        )

    @cached_property
    def run(self) -> Measurements | DefinitionError:
        """The figures of the folder's model on every probe, or what that model raised."""
        stock = self._start()
        is_exact, compared = self.worst_match == Match.EXACT, stock.compared if stock else self.probes.brief
        measurements = Measurements(
            self.pair, self.probes, self.reference, self.decode, is_exact, compared, self.twins
        )
        try:
            measurements.run(self.read)
        except DefinitionError as error:
            return error
        return measurements

    @property
    def runs(self) -> bool:
        return self.fits and isinstance(self.run, Measurements)

    @property
    def has_figures(self) -> bool:
        """Whether the report gets the figures of the folder's model."""
        return self.runs

    @property
    def measurements(self) -> Measurements:
        if isinstance(self.run, DefinitionError):
            raise self.run
        return self.run

    @cached_property
    def stock(self) -> StockRun | None:
        """What the stock runtime made of the folder. None if no stock runtime has its family."""
        if self.runs and self._stock:
            self._stock.finish(self.reference)
        return self._stock

    @cached_property
    def stock_gaps(self) -> dict[Probe, Gap]:
        """Between the stock runtime and our model, both in float32 with the folder's weights."""
        if not self.stock or self.stock.problem:
            return {}
        ours, theirs = self.measurements.outputs, self.stock.wide
        if self.measurements.is_mixture:
            return {probe: gap_apart_from_ties(probe, theirs[probe], ours[probe]["logits"]) for probe in ours}
        return {probe: gap(probe, {"logits": theirs[probe]}, ours[probe]) for probe in ours}

    @property
    def stock_is_faithful(self) -> bool:
        """Whether the stock runtime runs the folder's model, so that all its loss comes from rounding."""
        gaps = self.stock_gaps.values()
        return bool(gaps) and all(found.excess <= RECURRENT_SLACK for found in gaps)

    @property
    def takes_advice(self) -> bool:
        """Whether other widths are worth trying. A streamed source would be fetched again for each try."""
        is_wanted = self.options.advises and not self.options.stream
        return is_wanted and self.is_quantized and self.stock_is_faithful

    @cached_property
    def as_run(self) -> Loss | None:
        """The stock runtime's loss in the folder's dtype. None if it gave no finite logits."""
        return summarize(list(self.stock.scores.values()), self.max_kl) if self.stock else None

    @cached_property
    def loss(self) -> Loss | None:
        """The loss of rounding. None for an exact folder, and for one whose logits are not finite."""
        if self.measurements.is_exact:
            return None
        if self.stock_is_faithful:
            return self.as_run
        self.measurements.score_windows(self.read)
        scores, probes = self.measurements.scores, (*self.probes.windows, *self.probes.exact)
        return summarize([scores[probe] for probe in probes if probe in scores], self.max_kl)

    @cached_property
    def kv_loss(self) -> KVLoss | None:
        """None without --kv-bits. Measuring it holds the whole quantized model in memory."""
        if self.settings.kv_bits is None:
            return None
        windows = [window.ids.tolist() for window in self.probes.windows]
        return kv_loss(self.pair.folder, windows, self.settings.kv_bits)
