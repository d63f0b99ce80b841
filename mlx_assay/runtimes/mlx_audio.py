"""Open Whisper by the card's snippet, and run each of its stages on clips. Only the worker imports this."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_audio.stt.models.whisper.audio import HOP_LENGTH, N_SAMPLES, log_mel_spectrogram, pad_or_trim
from mlx_audio.stt.models.whisper.decoding import DecodingOptions
from mlx_audio.stt.models.whisper.timing import find_alignment

from mlx_assay.runtimes.messages import Heard, Listen, Listened, Spoken, run_snippet


def answer(request: Listen) -> Iterator[Heard | Listened]:
    opened = run_snippet(request.snippet)
    model = opened["model"]
    for clip in request.clips:
        yield _heard(model, clip)
    # Its loader rounds every float to float16, which would hide a departure.
    for file in sorted(opened["path"].glob("[!.]*.safetensors")):
        model.dtype = mx.float32
        model.load_weights(list(model.sanitize(mx.load(str(file))).items()), strict=False)
    inputs = {name: mx.array(value) for name, value in request.inputs.items()}
    states = model.encoder(inputs["input_features"].swapaxes(1, 2))
    logits = model.logits(inputs["input_ids"], inputs["audio"])
    yield Listened({"encoder": np.array(states[0]), "decoder": np.array(logits[0])})


def _heard(model: Any, clip: Spoken) -> Heard:
    """The steps of `generate` for one window, which would run the encoder three times."""
    frames, window = len(clip.samples) // HOP_LENGTH, 2 * model.dims.n_audio_ctx
    features = log_mel_spectrogram(clip.samples, n_mels=model.dims.n_mels, padding=N_SAMPLES)[:frames]
    mel = pad_or_trim(features, window, axis=-2).astype(model.dtype)
    states = model.encoder(mel[None])
    logits = model.logits(mx.array(clip.ids)[None], states)[0].astype(mx.float32)
    options = DecodingOptions(
        language=None if model.is_multilingual else "en", fp16=model.dtype == mx.float16
    )
    [result] = model.decode(states, options)

    def with_cross_attention(_: mx.array, tokens: mx.array) -> tuple[mx.array, list[mx.array]]:
        logits, _, attention = model.decoder(tokens, states)
        return logits, attention

    aligner = SimpleNamespace(
        forward_with_cross_qk=with_cross_attention, alignment_heads=model.alignment_heads
    )
    words = find_alignment(aligner, model.get_tokenizer(language=result.language), clip.text, mel, frames)
    starts = np.cumsum([0, *(len(word.tokens) for word in words)]).tolist()
    times = dict(zip(starts, (float(word.start) for word in words), strict=False))
    return Heard(np.array(features).T, np.array(logits), [int(token) for token in result.tokens], times)
