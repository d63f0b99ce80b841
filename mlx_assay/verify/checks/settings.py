"""Are the generation defaults, the processor's settings, any code and the licence the source's?"""

import copy
import inspect
import json
from collections.abc import Iterator
from typing import Any

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.tokenizer import EOS_KEY, GENERATION_CONFIG
from mlx_assay.log import logger
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.config import described, differences
from mlx_assay.verify.files.changes import purpose
from mlx_assay.verify.finding import Finding, failed

_OF_SAVING = ("transformers_version", "_from_model_config", "_commit_hash")
# mlx-lm takes only the stop ids from the generation config.
_MLX_VLM_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p")

_PROCESSOR, _IMAGES = "processor_config.json", "preprocessor_config.json"
# transformers 5 nests each part's settings in the processor's file, and 4 keeps them apart.
_PART_FILES = {"image_processor": _IMAGES, "video_processor": "video_preprocessor_config.json"}
_CLASS_KEYS = ("image_processor_type", "video_processor_type", "feature_extractor_type", "processor_class")


def check(context: Context) -> Iterator[Finding]:
    pair, changes = context.pair, context.changes
    folder, source = pair.folder, pair.source.checkpoint
    yield from changes.damage
    if not changes.damage:
        if changes.of("generation"):
            is_vlm = pair.source.family.runtime == "mlx-vlm" and not pair.is_text_only
            yield from _generation(folder, source, _MLX_VLM_DEFAULTS if is_vlm else ())
        if not pair.is_text_only:
            findings = list(_processor(folder, source)) if changes.of("processor") else []
            yield from findings
            if not findings and {_PROCESSOR, _IMAGES} & set(source.companions):
                yield Finding("passed", "processor", "Its settings are the source's.")
    for name in changes.of("code"):
        cause = f"{name} was {changes.states[name]}. It is code that runs for anyone who trusts the folder."
        is_changed = changes.states[name] == "changed"
        yield failed(name, "code", cause) if is_changed else Finding("warning", name, cause)
    yield from _licence(context)


def _licence(context: Context) -> Iterator[Finding]:
    states = {name: context.changes.states[name] for name in context.changes.of("licence")}
    for name, state in states.items():
        if state != "added":
            problem = "is missing" if state == "lost" else "differs from the source's"
            advice = "Copy in the source's before you share the folder."
            yield Finding("warning", "licence", f"The licence file {name} {problem}. {advice}")
    has_one = any(purpose(name) == "licence" for name in context.pair.folder.companions)
    if has_one and set(states.values()) <= {"added"}:
        yield Finding("passed", "licence", "The folder has a licence file.")


def _generation(folder: Checkpoint, source: Checkpoint, obeyed: tuple[str, ...]) -> Iterator[Finding]:
    """`obeyed` are the keys that the stock runtime takes as its defaults. Stop ids are judged elsewhere."""
    from mlx_assay.upstream.transformers.readings import generation_defaults

    ours, theirs = (
        {key: value for key, value in each.json(GENERATION_CONFIG).items() if value is not None}
        for each in (folder, source)
    )
    if keys := [(key,) for key in obeyed if ours.get(key) != theirs.get(key)]:
        said = described(GENERATION_CONFIG, keys, ours, theirs)
        yield failed(GENERATION_CONFIG, "generation", f"{said} mlx-vlm generates with that by default.")
        return
    defaults = generation_defaults() | {
        key: source.config.get(key) for key in ("bos_token_id", "pad_token_id")
    }
    changed = differences(defaults | ours, defaults | theirs)
    if others := [key for key in changed if key[0] not in (EOS_KEY, *_OF_SAVING)]:
        said = described(GENERATION_CONFIG, others, ours, theirs)
        yield Finding("warning", GENERATION_CONFIG, f"{said} Servers and apps take their defaults from it.")


def _processor(folder: Checkpoint, source: Checkpoint) -> Iterator[Finding]:
    ours, theirs = _processor_parts(folder), _processor_parts(source)
    for part in theirs | ours:
        got, wanted, name = ours.get(part, {}), theirs.get(part, {}), part.replace("_", " ")
        if got == wanted:
            continue
        if part == "image_processor" and wanted and not got:
            yield failed(_IMAGES, "processor", "The processor settings are missing.")
            continue
        # Saving a processor writes out a part that it had built from its defaults.
        if not wanted and part not in ("processor", "image_processor"):
            yield Finding("warning", "processor", f"The source has no settings for the folder's {name}.")
            continue
        known = _class_of(wanted or got)
        full, right = _with_defaults(known, got), _with_defaults(known, wanted)
        keys = list(differences(full, right))
        # A key that the class does not know is unread. Without a class, only an added key may be.
        read = _with_defaults(known, {}).keys() | _CLASS_KEYS if known else wanted.keys()
        wrong = [key for key in keys if key[0] in read and (key[0] in got or key[0] not in _CLASS_KEYS)]
        wrong = [key for key in wrong if key[0] in wanted or key[0] not in _CLASS_KEYS]
        wrong += [key for key in keys if key not in wrong and key[0] in got and key[0] in wanted]
        if wrong:
            place = _PROCESSOR if part == "processor" else _PART_FILES.get(part, _PROCESSOR)
            yield failed(place, "processor", described(f"the {name}'s settings", wrong, full, right))
        elif keys:
            said = described(f"the {name}'s settings", keys, full, right)
            yield Finding("warning", "processor", f"{said} That is not known to change an input.")


def _processor_parts(checkpoint: Checkpoint) -> dict[str, Config]:
    """The settings of the processor, and of each of its parts, wherever they are stored."""
    outer = checkpoint.json(_PROCESSOR)
    outer.pop("chat_template", None)
    parts = {part: checkpoint.json(file) for part, file in _PART_FILES.items()}
    for key in [key for key in outer if key.endswith(("_processor", "_extractor"))]:
        if isinstance(outer[key], dict):
            parts[key] = outer.pop(key)
    # Any of the files may name the whole processor's class and code.
    for settings in parts.values():
        outer = {key: settings.pop(key) for key in ("processor_class", "auto_map") if key in settings} | outer
    for settings in parts.values():
        for key in settings.keys() & _CLASS_KEYS:
            settings[key] = str(settings[key]).removesuffix("Fast").removesuffix("Pil")
    return {part: settings for part, settings in (parts | {"processor": outer}).items() if settings}


def _class_of(settings: Config) -> Any:
    """transformers' class for these settings, if it has one that works without torchvision."""
    import transformers

    name = next((str(settings[key]) for key in _CLASS_KEYS if key in settings), "")
    found = (getattr(transformers, each, None) for each in (f"{name}Pil", name) if "Processor" in name)
    return next(
        (each for each in found if isinstance(each, type) and "is_dummy" not in vars(type(each))), None
    )


def _with_defaults(known: Any, settings: Config) -> Config:
    """The settings as the class holds them. One that cannot be built alone shows its arguments' defaults."""
    if known is None:
        return {key: value for key, value in settings.items() if value is not None}
    arguments = inspect.signature(known.__init__).parameters.values()
    values = {each.name: each.default for each in arguments if each.default is not each.empty}
    values |= dict.fromkeys(getattr(getattr(known, "valid_kwargs", None), "__annotations__", ())) | settings
    if not hasattr(known, "get_attributes"):
        try:
            built = json.loads(known(**copy.deepcopy(settings)).to_json_string())
        except Exception:  # Its validators raise classes of their own. The plain values still differ.
            logger.debug("A processor refused its settings:", exc_info=True)
        else:
            values |= {key: value for key, value in built.items() if key not in _CLASS_KEYS}
    return values
