"""Prompt caches: save one, convert it for another runtime, and resume generation from it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.config import CONTEXT_LIMIT
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.disk import user_path
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.log import notice, progress
from mlx_assay.macos import wired
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.models.decoder import Decoder
from mlx_assay.models.registry import family_for, refuse_other_task
from mlx_assay.quantize.kv.files import (
    LAYOUTS,
    CacheOrigin,
    PromptFile,
    adopted,
    check_model,
    check_writable,
    fingerprint,
    is_finite,
    model_name,
    read_file,
    write_file,
)
from mlx_assay.quantize.kv.files.canonical import OWN_LAYOUT, cast, describe, fitted, position, tidy
from mlx_assay.quantize.kv.layers import kind, make_cache, quantize_cache
from mlx_assay.quantize.kv.setting import Setting, check_width, float_dtype, setting_for

_PREFILL_TOKENS = 512
_SEAM = "[the saved prompt]"


@dataclass(frozen=True)
class Saved:
    file: Path
    layout: str
    tokens: int | None
    width: str
    bytes: int


@wired()
def save_prompt(
    folder: str | Path,
    text: str,
    output: str | Path,
    *,
    layout: str = "mlx-lm",
    bits: int | None = None,
    nearest: bool = False,
    system: str | None = None,
    raw: bool = False,
    trust_remote_code: bool = False,
) -> Saved:
    """Read a prompt, and write its cache. In a chat the user's turn stays open, as mlx-lm leaves it."""
    output = _checked_request(output, layout, bits)
    checkpoint = open_checkpoint(folder)
    refuse_other_task(checkpoint, "has no KV cache to save")
    tokenizer = load_tokenizer(checkpoint.folder(), trust_remote_code=trust_remote_code)
    raw = raw or not tokenizer.chat_template
    ids = _opening_ids(tokenizer, text, system, raw)
    if len(ids) >= (limit := checkpoint.config.get(CONTEXT_LIMIT) or len(ids) + 1):
        raise InputError(f"The prompt has {len(ids):,} tokens, and this folder is capped at {limit:,}.")
    model = tune_for_device(lazy_model(checkpoint))
    setting = setting_for(checkpoint, bits) if layout == OWN_LAYOUT else None
    caches, dtype = make_cache(model, setting), getattr(mx, float_dtype(checkpoint))

    def for_file(nearest: bool) -> list[Any]:
        try:
            tidied = [cast(tidy(cache), dtype) for cache in caches]
        except ValueError as error:
            raise InputError(f"This model's cache cannot be saved: {error}.") from error
        return fitted(tidied, layout, None if setting else bits, nearest=nearest)

    with progress(f"Reading {len(ids):,} tokens", len(ids)) as advance:
        for start in range(0, len(ids), _PREFILL_TOKENS):
            model(mx.array([ids[start : start + _PREFILL_TOKENS]]), cache=caches)
            mx.eval([cache.state for cache in caches])
            # A refusal should not wait for the end of a long prompt.
            if not start and not nearest:
                for_file(nearest)
            advance(_PREFILL_TOKENS)
    file = PromptFile(for_file(nearest), layout, _names(checkpoint, folder))
    if not all(map(is_finite, file.caches)):
        raise CheckFailed("The model gives NaN or infinity. `mlx-assay verify` finds the layer that does.")
    if layout != OWN_LAYOUT:
        _warn_of_differences(checkpoint)
    return _written(
        output, replace(file, origin=CacheOrigin(weights=fingerprint(checkpoint), ids=ids, raw=raw))
    )


def convert_prompt(
    path: str | Path,
    output: str | Path,
    layout: str,
    *,
    bits: int | None = None,
    nearest: bool = False,
    model: str | Path | None = None,
) -> Saved:
    """Rewrite a prompt cache of any layout. `model` is the folder that a file from another tool is for."""
    path, output = user_path(path), _checked_request(output, layout, bits)
    file = read_file(path)
    if output.exists() and output.samefile(path):
        raise InputError(f"{output} is the file to convert. Choose another with -o.")
    if model is not None:
        checkpoint = open_checkpoint(model)
        if file.origin:
            check_model(path, file, checkpoint)
        file.metadata |= _names(checkpoint, model)
        file.origin = file.origin or CacheOrigin(weights=fingerprint(checkpoint))
    elif named := file.metadata.get("model"):
        file.metadata["model"] = model_name(named)
        # The weights can no longer be found by their path, so their fingerprint takes its place.
        if not file.origin and file.metadata["model"] != named and Path(named, CONFIG).is_file():
            file.origin = CacheOrigin(weights=fingerprint(open_checkpoint(named)))
    caches = fitted(file.caches, layout, bits, nearest=nearest)
    return _written(output, replace(file, caches=caches, layout=layout))


def resume(
    path: str | Path,
    checkpoint: Checkpoint,
    model: nn.Module,
    tokenizer: Any,
    text: str,
    setting: Setting | None = None,
    raw: bool = False,
) -> tuple[list[Any], list[int]]:
    """The saved cache, and the ids that continue its prompt with `text`. `setting` quantizes float layers."""
    path = user_path(path)
    file = read_file(path)
    check_model(path, file, checkpoint)
    caches = adopted(path, file, model)
    saved_ids = file.origin and file.origin.ids
    ids = _further_ids(tokenizer, text, raw or bool(file.origin and file.origin.raw))
    if not ids:
        if not saved_ids or not all(cache.is_trimmable() for cache in caches):
            raise InputError("The prompt is empty. Give --prompt the text that follows the saved one.")
        for cache in caches:
            cache.trim(1)
        ids = saved_ids[-1:]
    if saved_ids:
        _keep_embeddings(model, caches, saved_ids)
    else:
        _warn_of_differences(checkpoint)
    if setting and any(kind(cache) in ("PackedCache", "QuantizedKVCache") for cache in caches):
        notice(f"Note: {path} is quantized already, and stays so: {describe(caches)}.")
    elif setting:
        caches = quantize_cache(model, caches, setting)
    return caches, ids


def _checked_request(output: str | Path, layout: str, bits: int | None) -> Path:
    if layout not in LAYOUTS:
        raise InputError(f"There is no layout {layout!r}. Choose {', '.join(LAYOUTS)}.")
    if bits is not None:
        check_width(bits)
    check_writable(output := user_path(output))
    return output


def _names(checkpoint: Checkpoint, given: str | Path) -> dict[str, str]:
    """The entries that `mlx_lm.generate` needs."""
    source = checkpoint.source
    return {"model": source.id if source.revision else model_name(given), "tokenizer_config": "{}"}


def _written(output: Path, file: PromptFile) -> Saved:
    write_file(output, file)
    if output.suffix != ".safetensors" and file.layout != OWN_LAYOUT:
        notice("Note: mlx-lm and Swift open only a file whose name ends in .safetensors.")
    return Saved(output, file.layout, position(file.caches), describe(file.caches), output.stat().st_size)


def _warn_of_differences(checkpoint: Checkpoint) -> None:
    for difference in family_for(checkpoint.config).deviations(checkpoint.config):
        notice(f"Warning: {difference}. Its caches and ours can differ for that reason.")


def _opening_ids(tokenizer: Any, text: str, system: str | None, raw: bool) -> list[int]:
    if not text.strip():
        raise InputError("The prompt is empty. Give the text to save.")
    if not raw:
        messages = [] if system is None else [{"role": "system", "content": system}]
        chat = _rendered(
            tokenizer, [*messages, {"role": "user", "content": text}], continue_final_message=True
        )
        return tokenizer.encode(chat, add_special_tokens=False, verbose=False)
    if system is not None:
        raise InputError("--system needs the chat template, and none is in use. Put its text in the prompt.")
    return tokenizer.encode(text, verbose=False)


def _further_ids(tokenizer: Any, text: str, raw: bool) -> list[int]:
    if not raw and tokenizer.chat_template:
        chat = _rendered(tokenizer, [{"role": "user", "content": _SEAM + text}], add_generation_prompt=True)
        text = chat.partition(_SEAM)[2]
    # Some tokenizers put a space before whatever comes first, so something else does.
    lead, joined, alone = (
        tokenizer.encode(part, add_special_tokens=False) for part in ("\n", "\n" + text, text)
    )
    return joined[len(lead) :] if joined[: len(lead)] == lead else alone


def _rendered(tokenizer: Any, messages: list[dict[str, str]], **options: bool) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The chat template refuses this prompt: {cause}. Try --raw.") from error


def _keep_embeddings(model: nn.Module, caches: list[Any], ids: list[int]) -> None:
    """Keep the prompt's embeddings, from which a decoder rebuilds its caches at LongRoPE's limit.

    mlx-lm's rotating cache cannot be emptied for that, so it is left out.
    """
    for decoder in model.modules():
        due = isinstance(decoder, Decoder) and len(ids) <= (decoder.args.rope.limit or 0)
        if due and "RotatingKVCache" not in map(kind, caches):
            caches[0].embeddings = decoder.embed_tokens(mx.array([ids]))
