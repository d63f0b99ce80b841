"""Keep a tokenizer's class when a repair changes the `model_type`, from which transformers may take it."""

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.transforms.transform import REPAIRED_FROM
from mlx_assay.upstream.source_text import imposed_tokenizer_class

TOKENIZER_CONFIG = "tokenizer_config.json"


def kept_tokenizer_class(source: Checkpoint, config: Config) -> Config:
    """The keys to change in the source's tokenizer_config.json, for a folder with this config."""
    if REPAIRED_FROM not in config or config["model_type"] == source.config["model_type"]:
        return {}
    settings = source.json(TOKENIZER_CONFIG)
    declared = settings.get("tokenizer_class")
    # With code of its own, the class does not depend on the family.
    if "auto_map" in settings or not isinstance(declared, str | None):
        return {}
    imposed = imposed_tokenizer_class(source.config["model_type"], declared)
    return {"tokenizer_class": imposed} if imposed else {}
