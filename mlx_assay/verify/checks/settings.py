"""Are the image processor's settings the source's, and did the licence come along?"""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed

_LICENCES = ("licen[cs]e*", "copying*")
# How transformers says which class to use. They change from version to version, and change no pixel.
_CLASS_KEYS = ("auto_map", "processor_class", "image_processor_type", "feature_extractor_type")


def check(context: Context) -> Iterator[Finding]:
    folder, source = context.pair.folder, context.pair.source.checkpoint
    if (wanted := _processor_settings(source)) and not context.pair.is_text_only:
        yield _processor(_processor_settings(folder), wanted)
    if licences := _licences(source):
        if _licences(folder):
            yield Finding("passed", "licence", "The folder has a licence file.")
        else:
            advice = f"Copy in the source's {licences[0]} before you share the folder."
            yield Finding("warning", "licence", f"The licence is missing. {advice}")


def _licences(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.companions if any(fnmatchcase(name.lower(), p) for p in _LICENCES)]


def _processor_settings(checkpoint: Checkpoint) -> Config:
    """transformers 5 nests the image processor's settings in the processor's file, and 4 keeps them apart."""
    outer = checkpoint.json("processor_config.json")
    nested = outer.pop("image_processor", None)
    settings = (
        checkpoint.json("preprocessor_config.json") | outer | (nested if isinstance(nested, dict) else {})
    )
    return {key: value for key, value in settings.items() if key not in _CLASS_KEYS and value is not None}


def _processor(ours: Config, theirs: Config) -> Finding:
    if not ours:
        return failed("preprocessor_config.json", "processor", "The processor settings are missing.")
    # A nested processor, such as one for video, is saved again with all its defaults.
    plain = [key for key, value in theirs.items() if not key.endswith("_processor")]
    if key := next((key for key in plain if key in ours and ours[key] != theirs[key]), None):
        cause = f"The processor setting {key} is {str(ours[key])[:80]} and should be {str(theirs[key])[:80]}."
        return failed("preprocessor_config.json", "processor", cause)
    if absent := [key for key in plain if key not in ours]:
        detail = f"The processor settings lack the source's {', '.join(absent[:5])}, so defaults apply."
        return Finding("warning", "processor", detail)
    return Finding("passed", "processor", "Its settings are the source's.")
