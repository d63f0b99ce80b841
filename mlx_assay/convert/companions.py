"""Carry the tokenizer, templates, generation config and licence into a folder."""

import codecs
import shutil
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.companions import check_companion, has_harmful_bom
from mlx_assay.checkpoint.text import write_json
from mlx_assay.convert.plan import Plan

_GENERATION = "generation_config.json"
_EOS = "eos_token_id"


def write_companions(checkpoint: Checkpoint, plan: Plan, folder: Path) -> None:
    """Byte for byte, unless a stock runtime would then fail or run past the end of a reply."""
    for name in plan.companions:
        source, target = checkpoint.source.path(name), folder / name
        check_companion(checkpoint.source, name)
        target.parent.mkdir(exist_ok=True)
        if name == _GENERATION and (hidden := hidden_stop_ids(checkpoint)):
            settings = checkpoint.json(name)
            write_json(target, settings | {_EOS: _ids(settings) + hidden})
        elif has_harmful_bom(checkpoint.source, name):
            target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
        else:
            shutil.copyfile(source, target)


def with_stop_ids(config: Config, checkpoint: Checkpoint) -> Config:
    """Some runtimes read only the config, so it gets the generation config's ids too."""
    own = _ids(config)
    every = list(dict.fromkeys(own + _ids(config.get("text_config")) + _ids(checkpoint.json(_GENERATION))))
    return config if every == own else config | {_EOS: every if len(every) > 1 else every[0]}


def hidden_stop_ids(checkpoint: Checkpoint) -> list[int]:
    """The config's ids that mlx-lm would miss: it takes the generation config's, and the tokenizer's."""
    named, config = _ids(checkpoint.json(_GENERATION)), checkpoint.config
    hidden = [token for token in _ids(config) or _ids(config.get("text_config")) if token not in named]
    if not (named and hidden):
        return []
    settings = checkpoint.json("tokenizer_config.json")
    text = settings.get("eos_token")
    text = text.get("content") if isinstance(text, dict) else text
    added = checkpoint.json("tokenizer.json").get("added_tokens")
    tokens = [token for token in added if isinstance(token, dict)] if isinstance(added, list) else []
    return [
        token
        for token in hidden
        if not any((entry.get("id"), entry.get("content")) == (token, text) for entry in tokens)
    ]


def _ids(section: Any) -> list[int]:
    named = section.get(_EOS) if isinstance(section, dict) else None
    return [token for token in (named if isinstance(named, list) else [named]) if type(token) is int]
