"""A checkpoint's tokenizer, chat template and stop ids."""

from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.text import read_json
from mlx_assay.errors import InputError

_STRINGS_TO_PARTS = (
    "{% set chat = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set chat.turns = chat.turns + [dict(turn, content=[{'type': 'text', 'text': turn.content}])"
    " if turn.content is string else turn] %}"
    "{% endfor %}{% set messages = chat.turns %}\n"
)
_WORDS = "a plain message"

GENERATION_CONFIG = "generation_config.json"
EOS_KEY = "eos_token_id"


def adopt_processor_template(tokenizer: Any, folder: Path) -> None:
    """A processor keeps its template in a file of its own, and gives it each message as a list of parts.

    Such a template drops a message that is a string, with no error.
    """
    if (path := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(path).get("chat_template") or tokenizer.chat_template
    if not isinstance(tokenizer.chat_template, str):
        return
    if _WORDS not in _sample_chat(tokenizer):
        tokenizer.chat_template = _STRINGS_TO_PARTS + tokenizer.chat_template
    # A processor adds this token where the template leaves it out, and a tokenizer does not.
    adds_bos = tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    if adds_bos and not _sample_chat(tokenizer).startswith(tokenizer.bos_token):
        tokenizer.chat_template = "{{ bos_token }}{# #}\n" + tokenizer.chat_template


def _sample_chat(tokenizer: Any) -> str:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template([{"role": "user", "content": _WORDS}], tokenize=False)
    except (TemplateError, TypeError):
        return ""


def load_tokenizer(folder: str | Path, *, trust_remote_code: bool = False) -> Any:
    """The transformers tokenizer of a local folder."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # transformers would check an unknown family's config as a bare one, which LongRoPE's keys break.
    config = read_json(Path(folder, CONFIG))
    known = config.get("model_type") in CONFIG_MAPPING
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=None if known else PreTrainedConfig(), trust_remote_code=trust_remote_code
        )
    # The tokenizers library raises plain Exception for a damaged file.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the tokenizer in {folder}: {cause} Copy in the source's files."
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{folder} has no tokenizer. Copy in the source's tokenizer files.")
    if {"vision_config", "img_processor"} & config.keys():
        adopt_processor_template(tokenizer, Path(folder))
    return tokenizer


def stop_ids(checkpoint: Checkpoint, tokenizer: Any) -> frozenset[int]:
    """Every id that ends a reply. The config, the generation config and the tokenizer each name some."""
    config = checkpoint.config
    sections = [config, config.get("text_config") or {}, checkpoint.json("generation_config.json")]
    named = [tokenizer.eos_token_id, *(section.get("eos_token_id") for section in sections)]
    ids = {token for entry in named for token in (entry if isinstance(entry, list) else [entry])}
    # Phi's templates close a turn with <|end|>, which its vision checkpoints list nowhere.
    if str(config.get("model_type")).startswith("phi"):
        ids.add(tokenizer.get_added_vocab().get("<|end|>"))
    return frozenset(token for token in ids if isinstance(token, int))


def with_stop_ids(config: Config, checkpoint: Checkpoint) -> Config:
    """The config, with the generation config's stop ids added. Some runtimes read only the config."""
    own = eos_ids(config)
    every = list(
        dict.fromkeys(own + eos_ids(config.get("text_config")) + eos_ids(checkpoint.json(GENERATION_CONFIG)))
    )
    return config if every == own else config | {EOS_KEY: every if len(every) > 1 else every[0]}


def hidden_stop_ids(checkpoint: Checkpoint) -> list[int]:
    """The config's stop ids that mlx-lm would miss. It reads only the generation config and the tokenizer."""
    named, config = eos_ids(checkpoint.json(GENERATION_CONFIG)), checkpoint.config
    hidden = [token for token in eos_ids(config) or eos_ids(config.get("text_config")) if token not in named]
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


def eos_ids(section: Any) -> list[int]:
    named = section.get(EOS_KEY) if isinstance(section, dict) else None
    return [token for token in (named if isinstance(named, list) else [named]) if type(token) is int]
