"""`--behaviour`: does the folder reply, stop, write JSON, call tools and recall as its source does?

The source is the folder's MLX model with the source's weights, which has just been held to PyTorch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay import __version__
from mlx_assay.checkpoint.config import context_length
from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.checkpoint.tokenizer import stop_ids
from mlx_assay.errors import CheckFailed
from mlx_assay.log import progress
from mlx_assay.macos import machine_memory
from mlx_assay.metrics import wilson_interval
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.quantize.kv.decoding.batch import greedy_replies
from mlx_assay.quantize.kv.setting import Setting, setting_for
from mlx_assay.tasks import skills
from mlx_assay.tasks.skills import Trial
from mlx_assay.upstream.mlx.compiling import uncompiled
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.report.schema import Rate, Skill

Reply = list[int]
# A source that passes a smaller share than this lacks the skill.
_LEAST_RATE = 0.5
_PLACE = "behaviour"


class Exercise(NamedTuple):
    words: str
    prompts: str
    """The name of its trials."""
    judge: Callable[[Trial, Reply, Reply], bool]
    """It is given a trial, a reply and the source's reply."""
    no_trials: str = "the context is too short"


def check(context: Context) -> Iterator[Finding]:
    if not context.settings.behaviour:
        return
    try:
        context.behaviour = _Bench(context).skills()
    except CheckFailed as error:
        yield Finding("warning", _PLACE, f"Its behaviour is not measured. {error}")
        return
    # Any rounding changes some words, so only a skill can be lost.
    lost = [
        f'"{skill.words}" ({skill.folder.rate:.0%} against {skill.source.rate:.0%})'
        for name, skill in context.behaviour.items()
        if name != "same"
        and skill.folder
        and skill.source
        and skill.folder.interval[1] < skill.source.interval[0]
    ]
    if lost:
        yield Finding("warning", _PLACE, f"It does clearly worse than its source at {', '.join(lost)}.")
    else:
        yield Finding("passed", _PLACE, "No skill that was measured is clearly worse than the source's.")


class _Bench:
    def __init__(self, context: Context) -> None:
        self.context, tokenizer = context, context.tokenizer
        self.stops = stop_ids(context.pair.folder, tokenizer)
        most = context_length(context.pair.folder.config)
        length = min(most, skills.LONG_RECALL_TOKENS if context.settings.long else skills.RECALL_TOKENS)
        made = {
            "questions": skills.questions(tokenizer),
            "json": skills.json_requests(tokenizer),
            "tools": skills.tool_requests(tokenizer),
            "recall": skills.recall_requests(tokenizer, length),
        }
        self.trials = {
            name: [trial for trial in trials if len(trial.ids) + trial.limit <= most]
            for name, trials in made.items()
        }
        self.exercises = {
            "same": Exercise(f"The same first {skills.SAME_TOKENS} tokens", "questions", _is_same),
            "stops": Exercise(f"Ends within {skills.REPLY_TOKENS} tokens", "questions", self._stops),
            "no_loop": Exercise("Does not loop", "questions", lambda _, reply, __: not skills.loops(reply)),
            "json": Exercise("Writes valid JSON", "json", self._is_right),
            "tools": Exercise(
                "Calls the right tool", "tools", self._is_right, "the template has no tool calls"
            ),
            "recall": Exercise(f"Finds a fact in {length:,} tokens", "recall", self._is_right),
        }

    def skills(self) -> dict[str, Skill]:
        theirs = self._source_replies
        found = {name: self._skill(exercise, theirs, None) for name, exercise in self.exercises.items()}
        measured = {name: self.exercises[name] for name, skill in found.items() if not skill.not_measured}
        model = lazy_model(self.context.pair.folder)
        mx.eval(model.parameters())
        model = tune_for_device(model)
        ours = self._replies("the folder", model, sorted({each.prompts for each in measured.values()}))
        found |= {name: self._skill(exercise, theirs, ours) for name, exercise in measured.items()}
        if setting := setting_for(self.context.pair.folder, self.context.settings.kv_bits):
            exercise = self.exercises["recall"]._replace(words=f"Finds it with {setting}")
            cached = (
                self._replies("its KV cache", model, ["recall"], setting) if "recall" in measured else None
            )
            found["recall_kv"] = self._skill(exercise, theirs, cached)
        return found

    def _skill(
        self, exercise: Exercise, theirs: Mapping[str, list[Reply]], ours: Mapping[str, list[Reply]] | None
    ) -> Skill:
        trials, right = self.trials[exercise.prompts], theirs[exercise.prompts]
        if not trials:
            return Skill(words=exercise.words, trials=0, not_measured=exercise.no_trials)
        source = list(map(exercise.judge, trials, right, right))
        skill = Skill(words=exercise.words, trials=len(trials), source=_rate(source))
        if np.mean(source) < _LEAST_RATE:
            skill.not_measured = "the source lacks this skill"
        elif ours is not None:
            folder = list(map(exercise.judge, trials, ours[exercise.prompts], right))
            skill.folder = _rate(folder)
            for part in dict.fromkeys(trial.part for trial in trials if trial.part):
                chosen = [at for at, trial in enumerate(trials) if trial.part == part]
                skill.parts[part] = (
                    len(chosen),
                    sum(source[at] for at in chosen),
                    sum(folder[at] for at in chosen),
                )
        return skill

    def _stops(self, _: Trial, reply: Reply, __: Reply) -> bool:
        return reply[-1] in self.stops

    def _is_right(self, trial: Trial, reply: Reply, _: Reply) -> bool:
        return trial.is_right(self.context.decode([token for token in reply if token not in self.stops]))

    def _replies(
        self, whose: str, model: nn.Module, names: Sequence[str], setting: Setting | None = None
    ) -> dict[str, list[Reply]]:
        every = [trial for name in names for trial in self.trials[name]]
        prompts, limits = [trial.ids for trial in every], [trial.limit for trial in every]
        with progress(f"Generating with {whose}", len(every)) as advance:
            return self._by_name(
                names, greedy_replies(model, prompts, limits, self.stops, setting, advance) if every else []
            )

    def _by_name(self, names: Sequence[str], replies: Sequence[Reply]) -> dict[str, list[Reply]]:
        rest = iter(replies)
        return {name: list(islice(rest, len(self.trials[name]))) for name in names}

    @cached_property
    def _source_replies(self) -> dict[str, list[Reply]]:
        """They are kept with the reference's results, so a second folder of the source spares them."""
        pair, stored, names = self.context.pair, self.context.cache, list(self.trials)
        asked = [(trial.ids, trial.limit) for name in names for trial in self.trials[name]]
        facts = [_PLACE, __version__, pair.source.checkpoint.fingerprint(), pair.source.config, asked]
        key = json_sha256([*facts, sorted(self.stops), str(mx.default_device())])[:32]
        if arrays := stored.get(key):
            return self._by_name(names, [row[row >= 0].tolist() for row in arrays["replies"]])
        # Weights that do not fit are read again for each token, a block at a time.
        fits = 4 * pair.weight_count < machine_memory() / 3
        with uncompiled():
            source = pair.runner(cache(pair.read_original) if fits else pair.read_original)
            replies = self._replies("the source", source.model, names)
        table = np.full((max(len(asked), 1), skills.REPLY_TOKENS), -1)
        for row, reply in zip(table, (reply for name in names for reply in replies[name]), strict=False):
            row[: len(reply)] = reply
        draft = stored.draft()
        draft["replies"] = table
        stored.store(key, draft)
        return replies


def _is_same(_: Trial, reply: Reply, right: Reply) -> bool:
    return reply[: skills.SAME_TOKENS] == right[: skills.SAME_TOKENS]


def _rate(results: Sequence[bool]) -> Rate:
    passed = sum(results)
    return Rate(passed=passed, rate=passed / len(results), interval=wilson_interval(passed, len(results)))
