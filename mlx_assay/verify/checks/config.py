"""Does config.json mean what the source's does, at every length?

A probe shows only what acts within its length. This compares every key by value, as each reader takes it.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property

import torch

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.config import CONTEXT_KEYS, context_length, is_length, text_section
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.tokenizer import EOS_KEY, GENERATION_CONFIG
from mlx_assay.models.registry import family_for
from mlx_assay.tasks.lengths import scales_rope
from mlx_assay.upstream.mlx_lm.definitions import keys_used
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.config import (
    ABSENT,
    Key,
    described,
    differences,
    differing_keys,
    fewest_keys,
    value_at,
)
from mlx_assay.verify.files import readings
from mlx_assay.verify.files.readings import REFUSED, ROPE_KEYS, Reading, leaves, read
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.pair import ModelPair

# Keys that act only in training, or say who saved the file. Runtimes take the dtype from the tensors.
_INERT = re.compile(
    r"_name_or_path|transformers_version|(torch_)?dtype|architectures|use_cache|return_dict|id2label|label2id"
    r"|output_(attentions|hidden_states|router_logits)|initializer_\w+|\w*(dropout|pdrop)|pretraining_tp"
    r"|\w+_loss_coef|gradient_checkpointing"
)
# Other checks judge these.
_ELSEWHERE = (EOS_KEY, "quantization", "quantization_config")
# The loaders obey these before any definition sees the config.
_LOADER_KEYS = {
    "mlx-lm": ("model_file", "quantize_activations"),
    "mlx-vlm": ("model_file", "quantize_activations", "temperature", "top_p", "top_k", "do_sample"),
}
# transformers pads and starts with these. An MLX runtime asks the tokenizer.
_TOKEN_IDS = ("bos_token_id", "pad_token_id")


def check(context: Context) -> Iterator[Finding]:
    comparison = ConfigComparison(context.pair)
    findings = list(comparison.findings())
    yield from findings or [Finding("passed", CONFIG, "Every setting means what the source's does.")]


class ConfigComparison:
    def __init__(self, pair: ModelPair) -> None:
        self.folder = _without_copies(pair.folder.config, pair.source.checkpoint.json(GENERATION_CONFIG))
        self.original = pair.source.checkpoint.config
        """The source's own file, which other converters copy."""
        self.wanted = pair.source.config
        """The same, spelled for the stock runtime and with any repair."""
        if pair.is_text_only:
            self.wanted = self.original = {k: v for k, v in self.original.items() if k != "vision_config"}
        elif self.folder["model_type"] != self.original["model_type"]:
            self.original = self.wanted
        self.runtime = family_for(self.folder).runtime
        self.keys = [key for key in differing_keys(self.folder, self.wanted) if key[-1] != EOS_KEY]
        self.arguments = readings.by_stock_runtime(self.runtime)
        self._known: dict[tuple[Callable[[Config], Config], int], Reading] = {}

    def findings(self) -> Iterator[Finding]:
        widths, copied = (self.folder.get(key) for key in ("quantization", "quantization_config"))
        if isinstance(widths, dict) and isinstance(copied, dict) and copied != widths:
            keys = list(differences(copied, widths))
            cause = described("config.json's quantization_config", keys, copied, widths)
            yield Finding("warning", CONFIG, f"{cause} mlx-lm reads the widths under quantization.")
        # transformers looks the name up in torch while it loads the tokenizer. The stock run hides torch.
        for key, value in leaves(self.folder):
            is_name = key[-1] in ("dtype", "torch_dtype") and isinstance(value, str)
            if is_name and not hasattr(torch, str(value)) and value != value_at(self.original, key):
                cause = f"In config.json, {key[-1]} is {value!r}, which is no dtype. transformers refuses it."
                yield failed(CONFIG, "config", cause)
        if not self.keys:
            return
        if reader := self.misreader(self.folder):
            found = fewest_keys(self.folder, self.wanted, lambda config: not self.misreader(config))
            rope = "The RoPE setting is wrong. " if found and found.involves("rope") else ""
            said = found or described(CONFIG, self.keys, self.folder, self.wanted)
            yield failed(CONFIG, "config", f"{rope}{said} {reader}")
            return
        changed = [key for key in self.keys if self._is_new(key)]
        if lengths := [key for key in changed if key[-1] in CONTEXT_KEYS]:
            said = described(CONFIG, lengths, self.folder, self.wanted)
            yield Finding("warning", "context length", f"{said} Apps take the context length from it.")
        if unknown := [key for key in changed if key not in lengths and not self._is_understood(key)]:
            said = described(CONFIG, unknown, self.folder, self.wanted)
            yield Finding(
                "warning", CONFIG, f"{said} That changes no model that was checked, but an app may read it."
            )

    def misreader(self, config: Config) -> str | None:
        """A sentence that says who takes this config for another model than the source's, if anyone does."""
        stock = self.runtime or "MLX"
        if any(
            config.get(key) != self.wanted.get(key) and config.get(key) for key in _LOADER_KEYS.get(stock, ())
        ):
            return f"{stock}'s loader obeys this."
        if self._changes_lengths(config):
            return "This acts on long prompts."
        for key, value in self._differing(self.arguments, config):
            # A converter that copies the source's file leaves out what we spell out, and the definition may
            # then derive it or ignore it. The model that it builds shows whether that matters.
            may_be_derived = value is None or not set(key).isdisjoint(ROPE_KEYS) or key[-1] not in self._used
            if not (may_be_derived and self._as_original(self.arguments, key, value)):
                return f"{stock} reads another model from it."
        for builder in (readings.as_built, readings.as_built_by_mlx_lm):
            for key, value in self._differing(builder, config, every=True):
                if not (key[-1] in CONTEXT_KEYS and value is None):
                    return f"{stock} builds another model from it."
        for key, value in self._differing(readings.by_transformers, config):
            if key[-1] not in _TOKEN_IDS and not self._as_original(readings.by_transformers, key, value):
                return "transformers reads another model from it."
        return None

    def _changes_lengths(self, config: Config) -> bool:
        """A RoPE value counts even in a copy that the other spelling hides, since readers differ in that."""
        ours, theirs = dict(leaves(config)), dict(leaves(self.wanted))
        changed = [key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]]
        if any(not set(key).isdisjoint(ROPE_KEYS) for key in changed):
            return True
        # Scaled RoPE derives its factors from the context length.
        if scales_rope(self.wanted) and any(key[-1] == "max_position_embeddings" for key in changed):
            return True
        is_declared = any(is_length(text_section(config).get(key)) for key in CONTEXT_KEYS)
        return is_declared and context_length(config) > context_length(self.wanted)

    def _differing(
        self, reader: Callable[[Config], Config], config: Config, *, every: bool = False
    ) -> Iterator[tuple[Key, object]]:
        ours, theirs = read(reader, config), self._reading(reader, self.wanted)
        if theirs is REFUSED:
            return
        if ours is REFUSED:
            ours, theirs = REFUSED, {}
        for key in ours.keys() | theirs.keys():
            if ours.get(key) != theirs.get(key) and (every or not (is_inert(key) or key[-1] in CONTEXT_KEYS)):
                yield key, ours.get(key)

    def _reading(self, reader: Callable[[Config], Config], config: Config) -> Reading:
        if (reader, id(config)) not in self._known:
            self._known[reader, id(config)] = read(reader, config)
        return self._known[reader, id(config)]

    def _as_original(self, reader: Callable[[Config], Config], key: Key, value: object) -> bool:
        original = self._reading(reader, self.original)
        return original is not REFUSED and original.get(key) == value

    @cached_property
    def _used(self) -> frozenset[str]:
        return keys_used(self.folder) if self.runtime == "mlx-lm" else frozenset()

    def _is_new(self, key: Key) -> bool:
        """Whether the value is neither ours nor the source's own. A null stands for no value."""
        values = [value_at(config, key) for config in (self.folder, self.wanted, self.original)]
        ours, *others = (None if value is ABSENT else value for value in values)
        return ours not in others

    def _is_understood(self, key: Key) -> bool:
        """Whether a reader takes this key, and so has shown that the new value means the same."""
        if is_inert(key) or not set(key[:2]).isdisjoint((*ROPE_KEYS, "rope_theta")):
            return True
        readers = (readings.by_transformers, self.arguments)
        ours, theirs = ([self._reading(r, config) for r in readers] for config in (self.folder, self.wanted))
        values = [(a.get(key), b.get(key)) for a, b in zip(ours, theirs, strict=True) if key in a or key in b]
        return bool(values) and all(a == b for a, b in values)


def is_inert(key: Key) -> bool:
    return any(name in _ELSEWHERE or _INERT.fullmatch(name) for name in key)


def _without_copies(config: Config, generation: Config) -> Config:
    """mlx-vlm's converter copies the generation config into config.json, whole and key by key."""
    copies = {key: generation[key] for key in _LOADER_KEYS["mlx-vlm"][2:] if key in generation}
    copies["generation_config"] = generation
    return {key: value for key, value in config.items() if key not in copies or value != copies[key]}
