"""Keep a tokenizer's class when the `model_type` changes, from which transformers may take it."""

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.upstream.source_text import imposed_tokenizer_class

TOKENIZER_CONFIG = "tokenizer_config.json"


def kept_tokenizer_class(source: Checkpoint, config: Config) -> Config:
    """The keys to change in the source's tokenizer_config.json, for a folder with this config."""
    # A stripped tower or --model-type changes the type before any repair does.
    original = str((source.mended_config or source.json(CONFIG)).get("model_type"))
    if config["model_type"] == original:
        return {}
    settings = source.json(TOKENIZER_CONFIG)
    declared = settings.get("tokenizer_class")
    # With code of its own, the class does not depend on the family.
    if "auto_map" in settings or not isinstance(declared, str | None):
        return {}
    imposed = imposed_tokenizer_class(original, declared)
    return {"tokenizer_class": imposed} if imposed else {}
