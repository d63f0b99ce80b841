"""The clips that Whisper is tried on, its features, and the word error rate."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.models.speech.whisper import sizes_of

RATE, HOP = 16_000, 160
_BUILT_IN = Path(__file__).parent / "clips"
_MOST_WINDOWS = 20
_SHORTEST = RATE // 10
# Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[^\s\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")


class SpeechClip(NamedTuple):
    name: str
    samples: np.ndarray
    """At most one window of the model, at 16 kHz."""


def read_audio(path: Path, seconds: float | None = None) -> np.ndarray:
    """One channel at 16 kHz, from mlx-audio's own loader."""
    from mlx_audio.audio_io import read

    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    try:
        samples, _ = read(path, dtype="float32", sample_rate=RATE, nchannels=1, duration=seconds)
    except Exception as error:  # Each of its decoders raises classes of its own.
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise InputError(f"mlx-audio cannot read {path} ({cause}). Give WAV, MP3 or FLAC.") from error
    if samples.size < _SHORTEST or not np.isfinite(samples).all():
        raise InputError(f"{path} is damaged, or holds under 0.1 s of sound. Give a recording of speech.")
    return samples.reshape(-1)


def window_samples(checkpoint: Checkpoint) -> int:
    return 2 * HOP * sizes_of(checkpoint.config)["n_audio_ctx"]


def read_clips(path: Path | None, window: int) -> list[SpeechClip]:
    """The built-in clips, or the start of a user's recording, cut into windows of this many samples."""
    if path is None:
        return [
            SpeechClip(file.stem, read_audio(file)[:window]) for file in sorted(_BUILT_IN.glob("[!.]*.mp3"))
        ]
    most = _MOST_WINDOWS * window
    samples = read_audio(path, most / RATE + 1)
    if len(samples) > most:
        notice(f"Note: the first {most // RATE} s of {path.name} are used.")
    runs = (samples[at : at + window] for at in range(0, min(len(samples), most), window))
    return [SpeechClip("audio", run) for run in runs if len(run) >= _SHORTEST]


def features_of(source: Checkpoint, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
    """transformers' log-mel features `[1, mels, frames]`.

    Past a clip's end they are zero, as in OpenAI's code and both runtimes. transformers pads with silence.
    """
    from transformers import WhisperFeatureExtractor

    mels, window = sizes_of(source.config)["n_mels"], window_samples(source)
    stored = source.json("processor_config.json").get("feature_extractor")
    settings = stored if isinstance(stored, dict) else source.json("preprocessor_config.json")
    extractor = WhisperFeatureExtractor.from_dict({"feature_size": mels} | settings | {"dither": 0.0})
    if (extractor.feature_size, extractor.sampling_rate, extractor.hop_length) != (mels, RATE, HOP):
        raise InputError(
            f"The source's feature extractor does not give {mels} mel bins each 10 ms at 16 kHz, "
            "which is all that mlx-audio computes. Check its preprocessor_config.json."
        )
    every = []
    for samples in clips:
        features = extractor(
            samples, sampling_rate=RATE, max_length=window, return_tensors="np"
        ).input_features
        features[..., len(samples) // HOP :] = 0
        every.append(features)
    return every


def word_errors(got: str, wanted: str) -> tuple[int, int]:
    """The words to change, add or drop, and those of `wanted`. Letter case and punctuation do not count."""
    ours, theirs = (
        _WORD.findall(re.sub(r"[.,!?;:\"“”¿¡。，、！？…-]", " ", x.lower())) for x in (got, wanted)
    )
    row = list(range(len(theirs) + 1))
    for count, word in enumerate(ours, 1):
        before, row = row, [count]
        for at, other in enumerate(theirs):
            row.append(min(before[at] + (word != other), before[at + 1] + 1, row[-1] + 1))
    return row[-1], len(theirs)
