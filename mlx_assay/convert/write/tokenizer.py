"""Add the `tokenizer.json` that Swift needs to a folder whose source has only a vocabulary."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.companions import is_vocabulary
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.templates import TOKENIZER_CONFIG
from mlx_assay.checkpoint.text import read_json, write_json
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert.plan import Plan
from mlx_assay.errors import InputError
from mlx_assay.log import notice

TOKENIZER = "tokenizer.json"
_AWKWARD = ("", " ", "  two spaces,\ta tab\r\n\n", "1234567.89 ÀÉ e\u0301 ﬁ 🙂 UPPER lower's <b> ")


def add_tokenizer_json(checkpoint: Checkpoint, plan: Plan, folder: Path) -> list[str]:
    """The names that `folder`, which holds its companions, has gained. A file that differs is left out."""
    names = {name.lower() for name in plan.companions}
    has_vocabulary = any(map(is_vocabulary, names))
    if TOKENIZER in names or not has_vocabulary:
        return []
    try:
        content, settings = _proved(checkpoint, plan, folder)
    except InputError as error:
        notice(f"Note: the folder has no {TOKENIZER}, which Swift needs. {error}")
        return []
    (folder / TOKENIZER).write_bytes(content)
    notice(f"Note: {TOKENIZER} was made from the source's vocabulary, since Swift needs it.")
    if not settings:
        return [TOKENIZER]
    _add_settings(folder, settings)
    return [TOKENIZER] if TOKENIZER_CONFIG in plan.companions else [TOKENIZER, TOKENIZER_CONFIG]


def _add_settings(folder: Path, settings: Config) -> None:
    path = folder / TOKENIZER_CONFIG
    write_json(path, (read_json(path) if path.exists() else {}) | settings)


def _special_tokens(tokenizer: Any) -> Config:
    return tokenizer.special_tokens_map | {
        "extra_special_tokens": sorted(map(str, tokenizer.extra_special_tokens))
    }


def _proved(checkpoint: Checkpoint, plan: Plan, folder: Path) -> tuple[bytes, Config]:
    """The file, and the keys that tokenizer_config.json must gain beside it."""
    from mlx_assay.tasks.text import plain_texts

    if "auto_map" in checkpoint.json("tokenizer_config.json"):
        raise InputError("The source's tokenizer has code of its own.")
    original = load_tokenizer(checkpoint.folder())
    if not original.is_fast:
        raise InputError(f"transformers cannot write {type(original).__name__} in that form.")
    backend = original.backend_tokenizer
    text = backend.to_str(pretty=True)
    # Swift reads the file alone. transformers prefers it to the vocabulary, but adds its class's own rules.
    alone = type(backend).from_str(text)
    with tempfile.TemporaryDirectory(prefix="mlx-assay-") as trial:
        for name in plan.companions:
            Path(trial, name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, Path(trial, name))
        write_json(Path(trial, CONFIG), plan.config)
        Path(trial, TOKENIZER).write_bytes(text.encode())
        reopened = load_tokenizer(trial)
        # transformers takes special tokens from a SentencePiece model only while there is no tokenizer.json.
        wanted, got = _special_tokens(original), _special_tokens(reopened)
        if settings := {key: value for key, value in wanted.items() if got.get(key) != value}:
            _add_settings(Path(trial), settings)
            reopened = load_tokenizer(trial)
    samples = [*plain_texts().values(), *_AWKWARD, "a ".join(original.get_added_vocab())]
    if reopened.get_vocab() != original.get_vocab() or not all(
        _agree(original, reopened, alone, sample) for sample in samples
    ):
        raise InputError("The one that transformers makes gives other tokens than the source's files.")
    return text.encode(), settings


def _agree(original: Any, reopened: Any, alone: Any, text: str) -> bool:
    ids = original.encode(text, verbose=False)
    same_ids = ids == reopened.encode(text, verbose=False) == alone.encode(text).ids
    return same_ids and original.decode(ids) == reopened.decode(ids)
