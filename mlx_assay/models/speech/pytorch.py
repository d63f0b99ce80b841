"""Whisper's PyTorch reference: transformers' model, which transcribes a clip and times its words."""

from contextlib import ExitStack
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.quantized import without_quantization
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.errors import InputError
from mlx_assay.models.speech.whisper import SIZES, sizes_of
from mlx_assay.upstream.transformers.classes import parsed_config
from mlx_assay.upstream.transformers.whisper import token_times

# OpenAI's code tells the English-only models by this.
_MULTILINGUAL_TOKENS = 51_865
_SPECIAL = ("startoftranscript", "translate", "transcribe", "notimestamps", "endoftext")


def whisper_config(checkpoint: Checkpoint) -> Any:
    values, sizes = without_quantization(checkpoint.config), sizes_of(checkpoint.config)
    if "n_mels" in values:
        inner = {f"{half}_ffn_dim": 4 * sizes["n_text_state"] for half in ("encoder", "decoder")}
        values = values | {SIZES[key]: size for key, size in sizes.items()} | inner | {"pad_token_id": None}
    return parsed_config(values)


def reference_model(checkpoint: Checkpoint, settings: Config, heads: list[list[int]]) -> Any:
    """With a clip and its `frames` it transcribes. With a clip, tokens and `audio` it runs its halves apart.

    With tokens and only one of those two, it gives logits.
    """
    model = transformers.WhisperForConditionalGeneration(whisper_config(checkpoint))
    model.transcriber = transcriber = Transcriber(model, load_tokenizer(checkpoint.folder()), settings, heads)

    def forward(use_cache: bool = False, **given: Tensor) -> Any:
        features, audio = given.get("input_features"), given.get("audio")
        states: Any = audio if features is None else model.model.encoder(features).last_hidden_state
        if "frames" in given:
            return transcriber.results(states, int(given["frames"]))
        if features is not None and audio is not None:
            return {"encoder": states[0], "decoder": transcriber.logits(given["input_ids"], audio)[0]}
        return CausalLMOutput(logits=transcriber.logits(given["input_ids"], states))

    model.forward = forward
    return model


class Transcriber:
    """Greedy decoding of one window with timestamps, under transformers' rules for Whisper's tokens."""

    def __init__(self, model: Any, tokenizer: Any, settings: Config, heads: list[list[int]]) -> None:
        self._model, self._settings, config = model, settings, model.config
        vocabulary = tokenizer.get_vocab()
        if lacking := [name for name in _SPECIAL if f"<|{name}|>" not in vocabulary]:
            raise InputError(f"The source's tokenizer lacks <|{lacking[0]}|>. Copy in Whisper's own.")
        self._start, self._translate, self._transcribe, self._untimed, self._end = (
            vocabulary[f"<|{name}|>"] for name in _SPECIAL
        )
        layers = config.decoder_layers
        # With none listed, the runtimes take every head of the later half.
        self._heads: list[Any] = heads or list(
            product(range(layers // 2, layers), range(config.decoder_attention_heads))
        )

    def logits(self, ids: Tensor, states: Tensor, cache: Any = None) -> Tensor:
        decoder = self._model.model.decoder
        hidden = decoder(ids, encoder_hidden_states=states, cache=cache, use_cache=cache is not None)
        return self._model.proj_out(hidden.last_hidden_state)

    def results(self, states: Tensor, frames: int) -> dict[str, Tensor]:
        """The encoder's states, the transcript with its prompt, its logits, its text and the text's times."""
        prompt, written = self.transcript(states)
        ids = torch.tensor([prompt + written], device=states.device)
        text = [token for token in written if token < self._end]
        return {
            "audio": states,
            "ids": ids[0],
            "decoder": self.logits(ids, states)[0],
            "text": torch.tensor(text, dtype=torch.int64),
            "times": self._times([*prompt, self._untimed], text, states, frames),
        }

    def transcript(self, states: Tensor) -> tuple[list[int], list[int]]:
        """The prompt, with the language that the model hears, and the tokens before the end token."""
        config, device = self._model.config, states.device
        prompt = [self._start]
        if config.vocab_size >= _MULTILINGUAL_TOKENS:
            logits = self.logits(torch.tensor([prompt], device=device), states)[0, 0]
            # The languages' tokens lie between these two.
            prompt += [
                self._start + 1 + int(logits[self._start + 1 : self._translate].argmax()),
                self._transcribe,
            ]
        rules, ids = self._rules(len(prompt), device), torch.tensor([prompt], device=device)
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        new = ids
        for _ in range(config.max_target_positions // 2):
            new = rules(ids, self.logits(new, states, cache)[:, -1]).argmax(-1, keepdim=True)
            if int(new) == self._end:
                break
            ids = torch.cat([ids, new], dim=1)
        return prompt, ids[0, len(prompt) :].tolist()

    def _rules(self, prompt: int, device: torch.device) -> Any:
        never, not_first = (
            self._settings.get(key) or [] for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        timing = SimpleNamespace(
            no_timestamps_token_id=self._untimed,
            eos_token_id=self._end,
            max_initial_timestamp_index=self._settings.get("max_initial_timestamp_index", 50),
        )
        return transformers.LogitsProcessorList(
            [
                transformers.SuppressTokensAtBeginLogitsProcessor(not_first, prompt, device=device),
                transformers.SuppressTokensLogitsProcessor(never, device=device),
                transformers.WhisperTimeStampLogitsProcessor(timing, prompt),
            ]
        )

    def _times(self, prompt: list[int], text: list[int], states: Tensor, frames: int) -> Tensor:
        if not text or frames < 2:
            return torch.zeros(0)
        ids, count = torch.tensor([[*prompt, *text, self._end]], device=states.device), frames // 2
        decoder, seen = self._model.model.decoder, {}

        def note(layer: int, attention: Any, given: tuple[Tensor, ...], named: dict[str, Any]) -> None:
            # Other clips pass through this layer in their turn.
            if named["key_value_states"] is states:
                projected = (attention.q_proj(given[0]), attention.k_proj(states[:, :count]))
                queries, keys = (
                    each[0].unflatten(-1, (attention.num_heads, -1)).swapaxes(0, 1) for each in projected
                )
                seen[layer] = (queries @ keys.mT * attention.scaling).softmax(-1)

        with ExitStack() as hooks:
            for layer in {layer for layer, _ in self._heads}:
                attention = decoder.layers[layer].encoder_attn
                hooks.enter_context(
                    attention.register_forward_pre_hook(partial(note, layer), with_kwargs=True)
                )
            decoder(ids, encoder_hidden_states=states, use_cache=False)
        weights = torch.stack([seen[layer][head] for layer, head in self._heads])
        return torch.from_numpy(token_times(weights, len(prompt)))
