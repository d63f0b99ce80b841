"""Make the clips of synthetic speech that ship with the package, from the `script.json` beside them.

    pip install piper-tts soundfile
    python -m benchmarks.tasks.clips mlx_assay/tasks/clips mlx_assay/quantize/tasks/clips

Piper draws noise, so each run gives slightly other audio.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

VOICES, RATE, SECONDS = "rhasspy/piper-voices", 16_000, 29


def load_voice(name: str) -> Any:
    from piper import PiperVoice

    locale, speaker, quality = name.split("-")
    path = f"{locale[:2]}/{locale}/{speaker}/{quality}/{name}.onnx"
    hf_hub_download(VOICES, f"{path}.json")
    return PiperVoice.load(hf_hub_download(VOICES, path))


def speak(line: dict) -> np.ndarray:
    """`language` has an English voice read another language. `pitch` and `noise` make other speakers."""
    voice = load_voice(line["voice"])
    voice.config.espeak_voice = line.get("language", voice.config.espeak_voice)
    pause = np.zeros(voice.config.sample_rate // 4, np.float32)
    parts = [part for chunk in voice.synthesize(line["text"]) for part in (chunk.audio_float_array, pause)]
    rate = round(voice.config.sample_rate * line.get("pitch", 1) / 50) * 50
    audio = 0.7 * resample_poly(np.concatenate(parts), RATE, rate)[: SECONDS * RATE]
    return audio + line.get("noise", 0) * np.random.default_rng(0).normal(size=len(audio))


if __name__ == "__main__":
    import soundfile

    for folder in map(Path, sys.argv[1:]):
        for name, line in json.loads((folder / "script.json").read_text(encoding="utf-8")).items():
            audio = speak(line)
            soundfile.write(
                folder / f"{name}.mp3", audio, RATE, compression_level=0.8, bitrate_mode="VARIABLE"
            )
            print(f"{name}: {len(audio) / RATE:.1f} s")
