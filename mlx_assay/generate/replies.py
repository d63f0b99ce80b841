"""Answer a Request."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.generate.decoding import beam_search, left_padded, make_sampler, prefill, sampled_tokens
from mlx_assay.generate.prompts import Prompt, image_prompt, room_for_reply, text_prompt
from mlx_assay.generate.request import Request
from mlx_assay.generate.runner import LoadedModel
from mlx_assay.log import notice
from mlx_assay.models.registry import own_families
from mlx_assay.quantize.kv import make_cache, reorder, setting_for
from mlx_assay.quantize.kv.files.tidy import position
from mlx_assay.quantize.kv.setting import Setting

# Of the logits' spread. It is above 16-bit rounding, and a false alarm costs only speed.
_BATCH_TOLERANCE = 0.05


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


def generate(
    runner: LoadedModel, request: Request, on_text: Callable[[str], None] | None = None
) -> Generation:
    """`on_text` gets the reply to a single prompt piece by piece, as it is settled."""
    runner.ranks.agree({f"the option {name}": value for name, value in asdict(request).items()})
    mx.random.seed(runner.ranks.from_leader(secrets.randbits(32) if request.seed is None else request.seed))
    setting = setting_for(runner.checkpoint, request.kv_bits)
    runner.ranks.agree({"the KV cache's setting": repr(setting), "the stop tokens": sorted(runner.stops)})
    if setting and request.kv_bits is None and runner.ranks.leads:
        notice(f"Using this folder's profiled cache: {setting}")
    result = Generation()
    alone = request.beams > 1 or request.images or not _pads_rightly(runner, len(request.prompts))
    for texts in [[text] for text in request.prompts] if alone else [list(request.prompts)]:
        prompts, cache = _prompts_and_cache(runner, request, texts, setting)
        replies = _reply_tokens(runner, request, prompts, cache, result, on_text)
        for text, tokens in zip(texts, replies, strict=True):
            stopped = tokens[-1] in runner.stops
            words = runner.tokenizer.decode(tokens[:-1] if stopped else tokens)
            result.replies.append(Reply(text, words, tokens, stopped))
    return result


def _pads_rightly(runner: LoadedModel, rows: int) -> bool:
    """Some stock definitions fail on a padded batch or mix its rows, so a few tokens try it first."""
    if rows == 1 or runner.checkpoint.config["model_type"] in own_families():
        return True

    def last_logits(prompts: list[list[int]]) -> mx.array:
        ids, padding = left_padded(prompts)
        cache = make_cache(runner.model, None, padding if len(prompts) > 1 else None)
        prefill(runner.model, ids, cache, {})
        return prefill(runner.model, ids[:, -1:], cache, {})

    short, long = [10, 11], list(range(12, 24))
    expected = mx.concatenate([last_logits([short]), last_logits([long])])
    try:
        batched = last_logits([short] + [long] * (rows - 1))[:2]
    except (ValueError, TypeError, AttributeError, IndexError, InputError, CheckFailed):
        return False
    return bool((batched - expected).abs().max() <= _BATCH_TOLERANCE * expected.std())


def _prompts_and_cache(
    runner: LoadedModel, request: Request, texts: Sequence[str], setting: Setting | None
) -> tuple[list[Prompt], list[Any]]:
    if request.prompt_cache:
        from mlx_assay.quantize.kv.prompts import resume

        cache, ids = resume(
            Path(request.prompt_cache),
            runner.checkpoint,
            runner.model,
            runner.tokenizer,
            texts[0],
            setting=setting,
            raw=request.raw,
        )
        return [Prompt(ids)], cache
    if request.images:
        prompts = [image_prompt(runner, text, request.images) for text in texts]
    else:
        prompts = [text_prompt(runner, text, request.system, raw=request.raw) for text in texts]
    _, padding = left_padded([prompt.ids for prompt in prompts])
    return prompts, make_cache(runner.model, setting, padding if len(prompts) > 1 else None)


def _reply_tokens(
    runner: LoadedModel,
    request: Request,
    prompts: Sequence[Prompt],
    cache: list[Any],
    totals: Generation,
    on_text: Callable[[str], None] | None,
) -> list[list[int]]:
    runner.ranks.agree({"the prompt's tokens": [prompt.ids for prompt in prompts]})
    model, (ids, _) = runner.model, left_padded([prompt.ids for prompt in prompts])
    resumed = (position(cache) or 0) if request.prompt_cache else 0
    limit = room_for_reply(runner, resumed + ids.shape[1], request.max_tokens)
    start = time.perf_counter()
    logits = prefill(model, ids, cache, prompts[0].media)
    prefilled = time.perf_counter()
    if request.beams > 1:
        replies = [beam_search(model, logits, cache, reorder, request.beams, runner.stops, limit)]
    else:
        replies = [[] for _ in prompts]
        streamer = _streamer(runner.tokenizer, on_text) if on_text else None
        sample = make_sampler(request.temperature, request.top_p)
        for new in sampled_tokens(model, logits, cache, sample, runner.stops, limit):
            for row, token in new.items():
                replies[row].append(token)
            if streamer and new[0] not in runner.stops:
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
