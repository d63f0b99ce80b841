"""Compare two tokenizers whole: as transformers loads them, and as their files stand for other readers."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.templates import TOKENIZER_CONFIG
from mlx_assay.checkpoint.text import read_text
from mlx_assay.checkpoint.tokenizer import TOKENIZER
from mlx_assay.tasks.text import plain_texts
from mlx_assay.verify.diagnose.config import described, differences
from mlx_assay.verify.finding import Finding, failed

_AWKWARD = "  two spaces,\ttab\r\n\n1234567.89 ÀÉ e\u0301 ﬁ 🙂 UPPER lower 's <b> . "
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_FIRST, _SECOND = ({"Sequence": {"id": name, "type_id": index}} for index, name in enumerate("AB"))
_PART_NAMES = {"vocab": "token ids", "added_tokens": "added tokens"}
_BEHAVIOUR = ("clean_up_tokenization_spaces", "split_special_tokens")
# These act only where a caller pads or truncates.
_BATCHING = ("model_max_length", "padding_side", "truncation_side", "model_input_names")
# Saving a tokenizer adds or drops these. They tell of the saving, or repeat what tokenizer.json holds.
_OF_SAVING = ("name_or_path", "is_local", "local_files_only", "backend", "chat_template")
_REPEATED = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "vocab_size")
_ENDS = ("add_bos_token", "add_eos_token")
_MLX_LM_KEYS = ("chat_template_type", "tool_parser_type")


class LoadedTokenizer:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        self.checkpoint, self.tokenizer = checkpoint, tokenizer

    @cached_property
    def loaded(self) -> Config:
        """The pipeline that transformers runs. A tokenizer's class may replace parts of the file's."""
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            # transformers sets these two anew for each call.
            return _parts(json.loads(backend.to_str()) | {"truncation": None, "padding": None})
        added = self.tokenizer.added_tokens_decoder
        return {
            "vocab": self.tokenizer.get_vocab(),
            "added_tokens": {str(index): token.__getstate__() for index, token in added.items()},
        }

    @cached_property
    def stored(self) -> Config:
        """The pipeline in tokenizer.json, with the defaults of the tokenizers library."""
        from tokenizers import Tokenizer

        text = read_text(self.checkpoint.source.path(TOKENIZER))
        written, full = json.loads(text), json.loads(Tokenizer.from_str(text).to_str())
        # The library numbers these anew, and Swift takes the file's word.
        full["added_tokens"] = written.get("added_tokens") or []
        full["model"]["vocab"] = written["model"]["vocab"]
        # The library knows a step by its fields, and Swift by its type.
        types = {part: written[part].get("type") for part in _STEPS if isinstance(written.get(part), dict)}
        return _parts(full) | {
            "type": {part: kind for part, kind in types.items() if kind != full[part]["type"]}
        }

    @cached_property
    def settings(self) -> Config:
        """What transformers took from tokenizer_config.json and the files beside it."""
        tokenizer, ids = self.tokenizer, self.tokenizer.encode("a")
        values = tokenizer.init_kwargs | tokenizer.special_tokens_map
        values |= {key: getattr(tokenizer, key, None) for key in (*_BEHAVIOUR, *_BATCHING)}
        values["add_bos_token"] = ids[:1] == [tokenizer.bos_token_id]
        values["add_eos_token"] = ids[-1:] == [tokenizer.eos_token_id]
        values["tokenizer_class"] = type(tokenizer).__name__
        values |= dict.fromkeys(_REPEATED[1:3], sorted(map(str, tokenizer.extra_special_tokens)))
        return {key: _plain(key, value) for key, value in values.items()}


def loaded_findings(ours: LoadedTokenizer, theirs: LoadedTokenizer) -> Iterator[Finding]:
    if cause := _other_part(ours.loaded, theirs.loaded):
        yield _fault(f"The tokenizer has {cause}")
        return
    named = {*ours.tokenizer.special_tokens_map, *theirs.tokenizer.special_tokens_map}
    got, wanted = ours.settings, theirs.settings
    if keys := [(key,) for key in (*sorted(named), *_BEHAVIOUR) if got.get(key) != wanted.get(key)]:
        yield _fault(described("the tokenizer's settings", keys, got, wanted))
        return
    # A class may add steps in Python, which no pipeline shows.
    texts = plain_texts() | {
        "oddly spaced": _AWKWARD,
        "special": " ".join(theirs.tokenizer.get_added_vocab()),
    }
    for kind, text in texts.items():
        ids = theirs.tokenizer(text, verbose=False)["input_ids"]
        if ours.tokenizer(text, verbose=False)["input_ids"] != ids:
            yield _fault(f"The tokenizer gives other token ids for {kind} text.")
            return
        if ours.tokenizer.decode(ids) != theirs.tokenizer.decode(ids):
            yield _fault(f"The tokenizer decodes {kind} text differently.")
            return
    if keys := [(key,) for key in (*_BATCHING, "extra_special_tokens") if got[key] != wanted[key]]:
        yield _warning(described("the tokenizer's settings", keys, got, wanted))


def file_findings(name: str, state: str, ours: LoadedTokenizer, theirs: LoadedTokenizer) -> Iterator[Finding]:
    """Judge a file that differs, in a folder whose tokenizer loads as the source's does."""
    has_pipeline = TOKENIZER in ours.checkpoint.source.files
    if name == TOKENIZER:
        if has_pipeline:
            yield from _stored_pipeline(ours, theirs)
        else:
            yield _fault("tokenizer.json is missing, and Swift needs it. Copy in the source's.")
    elif name == TOKENIZER_CONFIG:
        yield from _stored_settings(ours, theirs)
    elif not (has_pipeline if state == "lost" else _repeats(name, ours, theirs)):
        yield _warning(
            f"{name} was {state}. The tokenizer loads the same, but another reader may use that file."
        )


def _stored_pipeline(ours: LoadedTokenizer, theirs: LoadedTokenizer) -> Iterator[Finding]:
    """Saving a tokenizer writes the pipeline that was loaded. So each part may be that, or the file's."""
    try:
        got = ours.stored
    except Exception as error:  # The tokenizers library raises plain Exception.
        yield _fault(f"tokenizer.json is damaged: {str(error)[:200]}. Copy in the source's.")
        return
    wanted = theirs.stored if TOKENIZER in theirs.checkpoint.source.files else theirs.loaded
    resaved = [
        part for part in wanted if got.get(part) != wanted[part] and got.get(part) == theirs.loaded.get(part)
    ]
    # A tokenizer written in Python has no pipeline beyond its vocabulary to hold the file against.
    got = {part: got[part] for part in wanted}
    # A class moves work between these two, so one from each side is neither pipeline.
    if not {"normalizer", "pre_tokenizer"}.isdisjoint(resaved):
        wanted = wanted | {part: theirs.loaded[part] for part in ("normalizer", "pre_tokenizer")}
    if cause := _other_part(got, wanted | {part: got[part] for part in resaved}):
        yield _fault(f"tokenizer.json, which Swift reads as it stands, has {cause}")
    elif resaved:
        yield _warning(
            f"tokenizer.json has the {', '.join(_PART_NAMES.get(part, part) for part in resaved)} that "
            "transformers builds, where the source's file has another. Swift follows the file."
        )


def _stored_settings(ours: LoadedTokenizer, theirs: LoadedTokenizer) -> Iterator[Finding]:
    got, wanted = (
        {key: _plain(key, value) for key, value in each.checkpoint.json(TOKENIZER_CONFIG).items()}
        for each in (ours, theirs)
    )

    def is_harmless(key: str) -> bool:
        if key in _OF_SAVING or key.endswith("_file") or key in _MLX_LM_KEYS:
            return True
        # Saving a processor adds its class's name, and saving the tokenizer alone may drop it.
        if key == "processor_class":
            return key not in got or key not in wanted
        if key in got:
            return got[key] == theirs.settings.get(key) or (not got[key] and not theirs.settings.get(key))
        return key in _REPEATED or (
            key != "tokenizer_class" and ours.settings.get(key) == theirs.settings.get(key)
        )

    keys = [key for key in differences(got, wanted) if not is_harmless(key[0])]
    # transformers 5 ignores these beside a tokenizer.json. Swift and transformers 4 obey them.
    if ends := [key for key in keys if key[0] in _ENDS]:
        yield _fault(described(TOKENIZER_CONFIG, ends, got, wanted))
    elif keys:
        said = described(TOKENIZER_CONFIG, keys, got, wanted)
        yield _warning(f"{said} The tokenizer loads the same, but another reader may use that.")


def chat_handlers(
    ours: LoadedTokenizer, theirs: LoadedTokenizer, *, trust_remote_code: bool
) -> Iterator[Finding]:
    """mlx-lm lets tokenizer_config.json name a template and a tool parser from its own code."""
    if all(ours.settings.get(key) == theirs.settings.get(key) for key in _MLX_LM_KEYS):
        return
    from mlx_lm.utils import load_tokenizer

    # It infers the tool parser where none is named, and its converter saves that.
    stock = load_tokenizer(theirs.checkpoint.folder(), {"trust_remote_code": trust_remote_code}).init_kwargs
    keys = [
        (key,)
        for key in _MLX_LM_KEYS
        if ours.settings.get(key) not in (theirs.settings.get(key), stock.get(key))
    ]
    if keys:
        yield _fault(described(TOKENIZER_CONFIG, keys, ours.settings, stock))


def _repeats(name: str, ours: LoadedTokenizer, theirs: LoadedTokenizer) -> bool:
    """Whether a file says only what the source's file of that name says, or what the tokenizer holds."""
    if not name.endswith(".json"):
        lines = ours.checkpoint.source.path(name).read_bytes().decode(errors="replace").splitlines()
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        return merges == theirs.loaded.get("merges")
    content = ours.checkpoint.json(name)
    if content == theirs.checkpoint.json(name):
        return True
    if name == "special_tokens_map.json":
        return all(_plain(key, value) == theirs.settings.get(key) for key, value in content.items())
    if name == "added_tokens.json":
        return content.items() <= theirs.tokenizer.get_added_vocab().items()
    return content == theirs.loaded["vocab"]


def _plain(key: str, value: Any) -> Any:
    """A token is its text here. Its flags are compared with the added tokens."""
    if key == "added_tokens_decoder" and isinstance(value, dict):
        return {str(i): t.__getstate__() if hasattr(t, "content") else t for i, t in value.items()}
    if key == "tokenizer_class":
        return str(value).removesuffix("Fast").replace("TokenizersBackend", "PreTrainedTokenizer")
    if isinstance(value, list):
        items = [_plain("", item) for item in value]
        return sorted(items, key=str) if key.endswith("special_tokens") else items
    if isinstance(value, dict):
        return (
            value["content"]
            if "content" in value
            else {name: _plain("", item) for name, item in value.items()}
        )
    return getattr(value, "content", value)


def _parts(pipeline: Config) -> Config:
    """A serialized tokenizer by part, with one spelling for all that gives the same ids and text."""
    model = {key: None if value == "" else value for key, value in pipeline["model"].items()}
    return {
        "vocab": model.pop("vocab"),
        "merges": model.pop("merges", None),
        "model": model,
        "type": {},
        "added_tokens": {str(token["id"]): token for token in pipeline["added_tokens"]},
        **{part: pipeline[part] for part in ("truncation", "padding")},
        **{part: _steps(part, pipeline[part]) for part in _STEPS},
    }


def _steps(part: str, step: Config | None) -> list[Config]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        [inner] = (value for value in step.values() if isinstance(value, list))
        # With no decoder, tokens are joined by spaces. With an empty one, they are not.
        return [each for child in inner for each in _steps(part, child)] or [step] * (part == "decoder")
    # After the model, ByteLevel's flags move only offsets.
    if step["type"] == "ByteLevel" and part in ("post_processor", "decoder"):
        return [{"type": "ByteLevel"}] if part == "decoder" else []
    if (step.get("single"), step.get("pair")) == ([_FIRST], [_FIRST, _SECOND]):
        return []
    return [{key: value for key, value in step.items() if key != "trim_offsets"}]


def _other_part(ours: Config, theirs: Config) -> str | None:
    """The end of a sentence that names the first part to differ, and the place in it."""
    for part in theirs | ours:
        got, wanted = ours.get(part), theirs.get(part)
        if got == wanted:
            continue
        if isinstance(got, list) and isinstance(wanted, list):
            got, wanted = ({str(i): item for i, item in enumerate(items)} for items in (got, wanted))
        got, wanted = {part: got}, {part: wanted}
        first = next(differences(got, wanted))
        name = _PART_NAMES.get(part, "merges" if part == "merges" else f"{part} settings")
        return f"other {name} than the source's. {described('its pipeline', [first], got, wanted)}"
    return None


def _fault(cause: str) -> Finding:
    return failed("tokenizer", "tokenizer", cause)


def _warning(cause: str) -> Finding:
    return Finding("warning", "tokenizer", cause)
