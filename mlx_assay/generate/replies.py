"""Answer a `Request`: turn its text and images into prompts, decode, and collect the replies."""

import secrets
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import mlx.core as mx

from mlx_assay.checkpoint.config import CONTEXT_LIMIT, text_section
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.generate.decoding import beam_search, left_padded, make_sampler, prefill, sampled_tokens
from mlx_assay.generate.loading import LoadedModel
from mlx_assay.generate.request import Request
from mlx_assay.log import logger, notice
from mlx_assay.macos import wired
from mlx_assay.models.registry import own_families
from mlx_assay.quantize.kv import make_cache, reorder, setting_for
from mlx_assay.quantize.kv.files.canonical import position
from mlx_assay.quantize.kv.setting import Setting

# Of the logits' spread. It is above 16-bit rounding, and a false alarm costs only speed.
_BATCH_TOLERANCE = 0.05


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    media: dict[str, mx.array] = field(default_factory=dict)
    """`pixel_values` and whatever else a vision model takes beside the ids."""


def text_prompt(loaded: LoadedModel, text: str, system: str | None, *, raw: bool) -> Prompt:
    tokenizer = loaded.tokenizer
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise InputError(
                "--system needs the chat template, and none is in use. Put its text in --prompt."
            )
        ids = tokenizer.encode(text)
    else:
        messages = [{"role": "system", "content": system}] if system is not None else []
        messages.append({"role": "user", "content": text})
        try:
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The chat template refuses this prompt: {error}. Try --raw.") from error
    if not ids:
        raise InputError("The prompt is empty. Give --prompt some text.")
    return Prompt(ids)


def image_prompt(loaded: LoadedModel, text: str, images: Sequence[str]) -> Prompt:
    from mlx_assay.models.vision.images import open_image

    if loaded.family.image_inputs is None:
        raise InputError("This model does not take images. Leave out --image.")
    if not loaded.ranks.leads:
        # Only the first part sees images, so only its machine needs them.
        return Prompt(loaded.ranks.from_leader(None))
    inputs = loaded.family.image_inputs(loaded.checkpoint, text, [open_image(Path(path)) for path in images])
    return Prompt(
        loaded.ranks.from_leader(inputs.pop("input_ids")[0].tolist()),
        {name: mx.array(value) for name, value in inputs.items()},
    )


def room_for_reply(loaded: LoadedModel, prompt_tokens: int, max_tokens: int) -> int:
    """A capped folder is wrong past its limit, so it stops there. Any other is only untrained there."""
    config = text_section(loaded.checkpoint.config)
    if limit := config.get(CONTEXT_LIMIT):
        if prompt_tokens >= limit:
            raise InputError(
                f"The prompt has {prompt_tokens:,} tokens, and this folder is capped at {limit:,}. "
                "Shorten it, or convert again with a larger --context and no --cap-context."
            )
        return min(max_tokens, limit - prompt_tokens)
    trained = config.get("max_position_embeddings")
    if isinstance(trained, int) and prompt_tokens > trained:
        notice(f"Warning: the prompt has {prompt_tokens:,} tokens, and the model was made for {trained:,}.")
    return max_tokens


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    tokens: list[int]
    """With the stop token, if there was one."""
    stopped: bool
    """False if it was cut off at the limit."""


@dataclass
class Generation:
    replies: list[Reply] = field(default_factory=list)
    prompt_tokens: int = 0
    prompt_seconds: float = 0
    reply_seconds: float = 0
    cache_bytes: int = 0


@wired()
def generate(
    loaded: LoadedModel, request: Request, on_text: Callable[[str], None] | None = None
) -> Generation:
    """`on_text` gets the reply to a single prompt piece by piece, as it is settled."""
    loaded.ranks.agree({f"the option {name}": value for name, value in asdict(request).items()})
    mx.random.seed(loaded.ranks.from_leader(secrets.randbits(32) if request.seed is None else request.seed))
    setting = setting_for(loaded.checkpoint, request.kv_bits)
    loaded.ranks.agree({"the KV cache's setting": repr(setting), "the stop tokens": sorted(loaded.stops)})
    if setting and request.kv_bits is None and loaded.ranks.leads:
        notice(f"Using this folder's profiled cache: {setting}")
    result = Generation()
    alone = request.beams > 1 or request.images or not _pads_rightly(loaded, len(request.prompts))
    for texts in [[text] for text in request.prompts] if alone else [list(request.prompts)]:
        prompts, cache = _prompts_and_cache(loaded, request, texts, setting)
        replies = _reply_tokens(loaded, request, prompts, cache, result, on_text)
        for text, tokens in zip(texts, replies, strict=True):
            stopped = tokens[-1] in loaded.stops
            words = loaded.tokenizer.decode(tokens[:-1] if stopped else tokens)
            result.replies.append(Reply(text, words, tokens, stopped))
    return result


def _pads_rightly(loaded: LoadedModel, rows: int) -> bool:
    """Some stock definitions fail on a padded batch or mix its rows, so a few tokens try it first."""
    if rows == 1 or loaded.checkpoint.config["model_type"] in own_families():
        return True

    def last_logits(ids: mx.array, cache: list[Any]) -> mx.array:
        prefill(loaded.model, ids, cache, {})
        return prefill(loaded.model, ids[:, -1:], cache, {})

    short, long = [10, 11], list(range(12, 24))
    alone = [
        last_logits(mx.array([prompt]), make_cache(loaded.model, None, None)) for prompt in (short, long)
    ]
    expected, (ids, padding) = mx.concatenate(alone), left_padded([short] + [long] * (rows - 1))
    try:
        batched = last_logits(ids, make_cache(loaded.model, None, padding))[:2]
    except (InputError, CheckFailed):
        # No cache of this kind holds padding, or padding gives NaN.
        return False
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        # Unless a stock definition was running, the fault is ours.
        if not any(module.startswith(("mlx_lm.", "mlx_vlm.")) for module in modules):
            raise
        logger.debug("The model takes no padded batch:", exc_info=True)
        return False
    return bool((batched - expected).abs().max() <= _BATCH_TOLERANCE * expected.std())


def _prompts_and_cache(
    loaded: LoadedModel, request: Request, texts: Sequence[str], setting: Setting | None
) -> tuple[list[Prompt], list[Any]]:
    if request.prompt_cache:
        from mlx_assay.quantize.kv.prompts import resume

        cache, ids = resume(
            Path(request.prompt_cache),
            loaded.checkpoint,
            loaded.model,
            loaded.tokenizer,
            texts[0],
            setting=setting,
            raw=request.raw,
        )
        return [Prompt(ids)], cache
    if request.images:
        prompts = [image_prompt(loaded, text, request.images) for text in texts]
    else:
        prompts = [text_prompt(loaded, text, request.system, raw=request.raw) for text in texts]
    _, padding = left_padded([prompt.ids for prompt in prompts])
    return prompts, make_cache(loaded.model, setting, padding if len(prompts) > 1 else None)


def _reply_tokens(
    loaded: LoadedModel,
    request: Request,
    prompts: Sequence[Prompt],
    cache: list[Any],
    totals: Generation,
    on_text: Callable[[str], None] | None,
) -> list[list[int]]:
    loaded.ranks.agree({"the prompt's tokens": [prompt.ids for prompt in prompts]})
    model, (ids, _) = loaded.model, left_padded([prompt.ids for prompt in prompts])
    resumed = (position(cache) or 0) if request.prompt_cache else 0
    limit = room_for_reply(loaded, resumed + ids.shape[1], request.max_tokens)
    start = time.perf_counter()
    logits = prefill(model, ids, cache, prompts[0].media)
    prefilled = time.perf_counter()
    if request.beams > 1:
        replies = [beam_search(model, logits, cache, reorder, request.beams, loaded.stops, limit)]
    else:
        replies = [[] for _ in prompts]
        streamer = _streamer(loaded.tokenizer, on_text) if on_text else None
        sample = make_sampler(request.temperature, request.top_p)
        for new in sampled_tokens(model, logits, cache, sample, loaded.stops, limit):
            for row, token in new.items():
                replies[row].append(token)
            if streamer and new[0] not in loaded.stops:
                streamer.put(mx.array([new[0]]))
        if streamer:
            streamer.end()
    totals.prompt_tokens += sum(len(prompt.ids) for prompt in prompts)
    totals.prompt_seconds += prefilled - start
    totals.reply_seconds += time.perf_counter() - prefilled
    totals.cache_bytes = max(totals.cache_bytes, sum(layer.nbytes for layer in cache))
    return replies


def _streamer(tokenizer: Any, on_text: Callable[[str], None]) -> Any:
    from transformers import TextStreamer

    streamer = TextStreamer(tokenizer)
    streamer.on_finalized_text = lambda text, stream_end=False: on_text(text)
    return streamer
