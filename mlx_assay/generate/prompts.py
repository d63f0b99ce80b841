"""From a user's words and images to a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import mlx.core as mx

from mlx_assay.checkpoint.config import CONTEXT_LIMIT, text_section
from mlx_assay.errors import InputError
from mlx_assay.generate.runner import LoadedModel
from mlx_assay.log import notice


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    media: dict[str, mx.array] = field(default_factory=dict)
    """`pixel_values` and whatever else a vision model takes beside the ids."""


def text_prompt(runner: LoadedModel, text: str, system: str | None, *, raw: bool) -> Prompt:
    tokenizer = runner.tokenizer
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
            raise InputError(f"The chat template refuses this prompt: {error}. Try --raw.") from None
    if not ids:
        raise InputError("The prompt is empty. Give --prompt some text.")
    return Prompt(ids)


def image_prompt(runner: LoadedModel, text: str, images: Sequence[str]) -> Prompt:
    from mlx_assay.models.vision.images import open_image

    if runner.family.image_inputs is None:
        raise InputError("This model does not take images. Leave out --image.")
    if not runner.ranks.leads:
        # Only the first part sees images, so only its machine needs them.
        return Prompt(runner.ranks.from_leader(None))
    inputs = runner.family.image_inputs(runner.checkpoint, text, [open_image(Path(path)) for path in images])
    return Prompt(
        runner.ranks.from_leader(inputs.pop("input_ids")[0].tolist()),
        {name: mx.array(value) for name, value in inputs.items()},
    )


def room_for_reply(runner: LoadedModel, prompt_tokens: int, max_tokens: int) -> int:
    """A capped folder is wrong past its limit, so it stops there. Any other is only untrained there."""
    config = text_section(runner.checkpoint.config)
    if limit := config.get(CONTEXT_LIMIT):
        if prompt_tokens >= limit:
            raise InputError(
                f"The prompt has {prompt_tokens:,} tokens, and this folder is capped at {limit:,}. "
                "Shorten it, or convert without --cap-context."
            )
        return min(max_tokens, limit - prompt_tokens)
    trained = config.get("max_position_embeddings")
    if isinstance(trained, int) and prompt_tokens > trained:
        notice(f"Warning: the prompt has {prompt_tokens:,} tokens, and the model was made for {trained:,}.")
    return max_tokens
