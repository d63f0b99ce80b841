"""Answer a `Request`: turn its text and images into prompts, decode, and collect the replies."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import mlx.core as mx

from mlx_assay.checkpoint.config import CONTEXT_LIMIT, text_section
from mlx_assay.errors import InputError
from mlx_assay.generate.beams import Beams, beam_search
from mlx_assay.generate.loading import LoadedModel
from mlx_assay.generate.questions import Question
from mlx_assay.generate.request import Request
from mlx_assay.log import notice, progress
from mlx_assay.macos import wired
from mlx_assay.quantize.kv import make_cache, setting_for
from mlx_assay.quantize.kv.decoding.batch import replies
from mlx_assay.quantize.kv.decoding.request import Decoding, Prompt, Room, make_sampler
from mlx_assay.quantize.kv.decoding.room import room_for
from mlx_assay.quantize.kv.decoding.sequences import Batching, batching_of
from mlx_assay.quantize.kv.decoding.single import reply_to
from mlx_assay.quantize.kv.files.canonical import position
from mlx_assay.quantize.kv.layers import into_pages
from mlx_assay.quantize.kv.setting import Setting
from mlx_assay.units import format_bytes, parse_size

# A job of fewer tokens fits wherever its model does, and is spared the call that sizes its cache.
_FEW_TOKENS = 4096


def text_prompt(loaded: LoadedModel, question: Question, system: str | None, *, raw: bool) -> Prompt:
    tokenizer = loaded.tokenizer
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise InputError(
                "--system needs the chat template, and none is in use. Put its text in --prompt."
            )
        if question.messages:
            raise InputError(
                f'{question.place} has messages, and this model has no chat template. Give it a "prompt".'
            )
        ids = tokenizer.encode(question.text)
    else:
        try:
            chat = question.chat(system)
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        except (jinja2.TemplateError, TypeError) as error:
            way_out = "Mend its messages" if question.messages else "Try --raw"
            raise InputError(
                f"{question.place} is refused by the chat template: {error}. {way_out}."
            ) from error
    if not ids:
        raise InputError(f"{question.place} is empty. Give it some text.")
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


def context_left(loaded: LoadedModel, place: str, prompt_tokens: int, max_tokens: int) -> int:
    """A capped folder is wrong past its limit, so it stops there. Any other is only untrained there."""
    config = text_section(loaded.checkpoint.config)
    if limit := config.get(CONTEXT_LIMIT):
        if prompt_tokens >= limit:
            raise InputError(
                f"{place} has {prompt_tokens:,} tokens, and this folder is capped at {limit:,}. "
                "Shorten it, or convert again with a larger --context and no --cap-context."
            )
        return min(max_tokens, limit - prompt_tokens)
    trained = config.get("max_position_embeddings")
    if isinstance(trained, int) and prompt_tokens > trained:
        notice(f"Warning: {place} has {prompt_tokens:,} tokens, and the model was made for {trained:,}.")
    return max_tokens


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    tokens: list[int]
    """With the stop token, if there was one."""
    stopped: bool
    """False if it was cut off at the limit."""


@dataclass(frozen=True)
class Generation:
    replies: list[Reply]
    prompt_tokens: int
    prompt_seconds: float
    reply_seconds: float
    cache_bytes: int


@wired()
def generate(
    loaded: LoadedModel, request: Request, on_text: Callable[[str], None] | None = None
) -> Generation:
    """`on_text` gets the reply to a single prompt piece by piece, as it is settled."""
    ranks = loaded.ranks
    ranks.agree({f"the option {name}": value for name, value in asdict(request).items()})
    mx.random.seed(ranks.from_leader(secrets.randbits(32) if request.seed is None else request.seed))
    setting = setting_for(loaded.checkpoint, request.kv_bits)
    ranks.agree({"the KV cache's setting": repr(setting), "the stop tokens": sorted(loaded.stops)})
    if setting and request.kv_bits is None and ranks.leads:
        notice(f"Using this folder's profiled cache: {setting}")
    prompts, saved = _prompts(loaded, request, setting)
    ranks.agree({"the prompt's tokens": [prompt.ids for prompt in prompts]})
    lengths = [(position(saved or []) or 0) + len(prompt.ids) for prompt in prompts]
    wanted = [
        context_left(loaded, question.place, length, request.max_tokens)
        for question, length in zip(request.prompts, lengths, strict=True)
    ]
    room = _room(loaded, request, setting, sum(lengths) + request.beams * sum(wanted))
    limits = [
        min(limit, _room_left(room, question.place, length, request.beams))
        for question, length, limit in zip(request.prompts, lengths, wanted, strict=True)
    ]
    how = Decoding(loaded.stops, setting, make_sampler(request.temperature, request.top_p), room)
    if request.beams > 1:
        found = _searched(loaded, prompts, limits, how, saved, request.beams)
    elif len(prompts) > 1:
        found = _batched(loaded, prompts, limits, how)
    else:
        found = [_streamed(loaded, prompts[0], limits[0], how, saved, on_text)]
    results = []
    for question, tokens, limit, asked in zip(request.prompts, found, limits, wanted, strict=True):
        stopped = tokens[-1] in loaded.stops
        words = loaded.tokenizer.decode(tokens[:-1] if stopped else tokens)
        results.append(Reply(question.text, words, tokens, stopped))
        if limit < asked and not stopped and ranks.leads:
            notice(f"Warning: {question.place} filled the cache after {limit:,} tokens. Raise --max-cache.")
    return Generation(results, sum(len(prompt.ids) for prompt in prompts), **asdict(how.usage))


def _prompts(
    loaded: LoadedModel, request: Request, setting: Setting | None
) -> tuple[list[Prompt], list[Any] | None]:
    """With the cache that a single prompt goes on from, if there is one."""
    if request.prompt_cache:
        from mlx_assay.quantize.kv.prompts import resume

        cache, ids = resume(
            Path(request.prompt_cache),
            loaded.checkpoint,
            loaded.model,
            loaded.tokenizer,
            request.prompts[0].text,
            setting=setting,
            raw=request.raw,
        )
        return [Prompt(ids)], cache
    if not request.images:
        return [text_prompt(loaded, each, request.system, raw=request.raw) for each in request.prompts], None
    prompts: list[Prompt] = []
    for question in request.prompts:
        prompt = image_prompt(loaded, question.text, request.images)
        # Every prompt has the same pixels, and one copy of them is enough.
        known = prompts[0].media if prompts else {}
        same = {name: array for name, array in known.items() if mx.array_equal(array, prompt.media[name])}
        prompts.append(Prompt(prompt.ids, {**prompt.media, **same}))
    return prompts, None


def _room(loaded: LoadedModel, request: Request, setting: Setting | None, tokens: int) -> Room:
    if request.max_cache is None and tokens < _FEW_TOKENS:
        return Room()
    room = room_for(
        loaded.model, setting, None if request.max_cache is None else parse_size(request.max_cache)
    )
    # Ranks must admit the same rows, so they all go by the one with the least room.
    return min((Room(*each) for each in loaded.ranks.gather(room)), key=lambda each: each.longest_reply(0))


def _room_left(room: Room, place: str, tokens: int, beams: int) -> int:
    if not (longest := room.longest_reply(tokens, beams)):
        raise InputError(
            f"{place} has {tokens:,} tokens, which need a cache of "
            f"{format_bytes(room.taken_by_reply(tokens, 1, beams))}, and there is room for "
            f"{format_bytes(room.size)}. Shorten it, give a lower --kv-bits, or raise --max-cache."
        )
    return longest


def _searched(
    loaded: LoadedModel,
    prompts: list[Prompt],
    limits: list[int],
    how: Decoding,
    saved: list[Any] | None,
    count: int,
) -> list[list[int]]:
    model, found = loaded.model, []
    is_paged = batching_of(model, Batching.EQUAL)
    if saved and is_paged:
        saved[:] = into_pages(model, saved)
    for prompt, limit in zip(prompts, limits, strict=True):
        beams = Beams(model, prompt, how, saved or (None if is_paged else make_cache(model, how.setting)))
        with how.usage.timing("prompt_seconds"):
            logits = beams.start()
        with how.usage.timing("reply_seconds"):
            found.append(beam_search(logits, beams.advance, count, how.stops, limit))
        how.usage.saw(sum(layer.nbytes for layer in beams.cache))
    return found


def _batched(loaded: LoadedModel, prompts: list[Prompt], limits: list[int], how: Decoding) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in prompts]
    bar = progress(f"Answering {len(prompts):,} prompts", len(prompts))
    with bar if loaded.ranks.leads else nullcontext(lambda _: None) as advance:
        for index, reply in replies(loaded.model, prompts, limits, how):
            found[index] = reply
            advance(1)
    return found


def _streamed(
    loaded: LoadedModel,
    prompt: Prompt,
    limit: int,
    how: Decoding,
    saved: list[Any] | None,
    on_text: Callable[[str], None] | None,
) -> list[int]:
    streamer, reply = on_text and _streamer(loaded.tokenizer, on_text), []
    for token in reply_to(loaded.model, prompt, limit, how, saved):
        reply.append(token)
        if streamer and token not in how.stops:
            streamer.put(mx.array([token]))
    if streamer:
        streamer.end()
    return reply


def _streamer(tokenizer: Any, on_text: Callable[[str], None]) -> Any:
    from transformers import TextStreamer

    streamer = TextStreamer(tokenizer)
    streamer.on_finalized_text = lambda text, stream_end=False: on_text(text)
    return streamer
