"""What a user can ask of `generate`, checked before the model loads."""

import math
from dataclasses import dataclass

from mlx_assay.errors import InputError
from mlx_assay.generate.questions import Question
from mlx_assay.units import parse_size

MAX_BEAMS = 64


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: tuple[Question, ...]
    images: tuple[str, ...]
    system: str | None
    raw: bool
    max_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    beams: int
    kv_bits: int | None
    prompt_cache: str | None
    max_cache: str | None

    def __post_init__(self) -> None:
        for flag, value, fits, allowed in (
            ("--max-tokens", self.max_tokens, self.max_tokens >= 1, "1 or more"),
            ("--temperature", self.temperature, 0 <= self.temperature < math.inf, "0 or more"),
            ("--top-p", self.top_p, 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("--beams", self.beams, 1 <= self.beams <= MAX_BEAMS, f"from 1 to {MAX_BEAMS}"),
            ("--seed", self.seed, 0 <= (self.seed or 0) < 2**64, "from 0 to 2^64 - 1"),
        ):
            if not fits:
                raise InputError(f"{flag} cannot be {value}. Give a number that is {allowed}.")
        if not self.prompts:
            raise InputError('There is no prompt. Add --prompt "your text", or --prompts FILE.')
        if self.max_cache is not None:
            parse_size(self.max_cache)
        try:
            "".join((*(prompt.text for prompt in self.prompts), self.system or "")).encode()
        except UnicodeEncodeError as error:
            raise InputError("The prompt is not UTF-8 text. Check the terminal's encoding.") from error
        if self.beams > 1 and self.temperature:
            raise InputError("Beam search does not sample. Leave out --temperature or --beams.")
        if self.top_p < 1 and not self.temperature:
            raise InputError("--top-p has no effect on greedy text. Add --temperature, such as 0.7.")
        if self.images and (self.raw or self.system is not None):
            raise InputError("Images go in the model's own template. Leave out --raw and --system.")
        if (self.images or self.raw or self.prompt_cache) and (chat := self._first_chat):
            raise InputError(
                f'{chat.place} has messages, which go only in the chat template. Give it a "prompt", or '
                "leave out --raw, --image and --prompt-cache."
            )
        if self.prompt_cache and (len(self.prompts) > 1 or self.images or self.system is not None):
            raise InputError("--prompt-cache continues with one --prompt, and takes no --image or --system.")

    @property
    def _first_chat(self) -> Question | None:
        return next((prompt for prompt in self.prompts if prompt.messages), None)
