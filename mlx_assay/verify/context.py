"""What the checks share. Each part is computed when a check first asks for it, and only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.quantize.kv.profile.loss import KVLoss, kv_loss
from mlx_assay.reference.cache import ReferenceCache
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.harness.definition import DefinitionError
from mlx_assay.verify.harness.expected import Expected
from mlx_assay.verify.harness.measurements import Measurements
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter
from mlx_assay.verify.harness.probes import (
    ProbeOptions,
    ProbeSet,
    ReferenceResults,
    choose_probes,
    run_reference,
)
from mlx_assay.verify.harness.scores import summarize
from mlx_assay.verify.identity import is_copy
from mlx_assay.verify.report.schema import Loss, VerifySettings, file_hashes
from mlx_assay.verify.weights.audit import Match, audit
from mlx_assay.verify.weights.fit import fit_parameters


@dataclass
class Context:
    pair: ModelPair
    cache: ReferenceCache
    options: ProbeOptions
    settings: VerifySettings

    # These need no forward pass.

    @cached_property
    def files(self) -> dict[str, str]:
        """The sha256 of each file that affects the model."""
        return file_hashes(self.pair.folder.source)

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
        return self.tokenizer.decode(ids) if self.tokenizer is not None else "".join(f"[{i}]" for i in ids)

    @cached_property
    def probes(self) -> ProbeSet:
        return choose_probes(self.pair, self.tokenizer, self.options)

    # These run the reference, the folder or both.

    @cached_property
    def expected(self) -> Expected:
        return Expected(self.pair.source.checkpoint, self.cache, self.options.trust_remote_code)

    @cached_property
    def reference(self) -> ReferenceResults:
        return run_reference(self.pair, self.probes, self.expected, self.options)

    @cached_property
    def run(self) -> Measurements | DefinitionError:
        """The figures of the folder's model on every probe, or what that model raised."""
        measurements = Measurements(
            self.pair, self.probes, self.reference, self.decode, self.worst_match == Match.EXACT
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
    def measurements(self) -> Measurements:
        if isinstance(self.run, DefinitionError):
            raise self.run
        return self.run

    @cached_property
    def loss(self) -> Loss | None:
        """None for an exact folder, and for one whose logits are not finite."""
        scores, probes = self.measurements.scores, (*self.probes.windows, *self.probes.exact)
        return summarize([scores[probe] for probe in probes if probe in scores], self.settings.max_kl)

    @cached_property
    def kv_loss(self) -> KVLoss | None:
        """None without --kv-bits. Measuring it holds the whole quantized model in memory."""
        if self.settings.kv_bits is None:
            return None
        windows = [window.ids.tolist() for window in self.probes.windows]
        return kv_loss(self.pair.folder, windows, self.settings.kv_bits)
