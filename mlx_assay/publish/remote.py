"""What a repo holds before an upload: whether it may be replaced, and which of its files then go."""

import re
from collections.abc import Collection
from functools import cache
from pathlib import PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.text import MAX_TEXT_BYTES
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.publish.names import as_config, replaced_files, weight_files

_LONGEST_NAME = 96
_LENGTH_BYTES = 8
_OTHER_MODEL = re.compile(
    r"(.*/)?((pytorch|tf|flax|openvino|adapter|diffusion_pytorch)_model|consolidated)[\w.-]*"
    r"\.(bin|safetensors|h5|msgpack|pth)|.*\.(gguf|ggml|onnx|tflite|mlmodel|nemo|keras|pte|llamafile)",
    re.IGNORECASE,
)
# Beside an MLX model, such a file is an extra. Without one, it is the repo's model.
_TENSORS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|npz|pb|pdparams)", re.IGNORECASE)
_TRAINER_STATE = re.compile(r"(.*/)?(training_args\.bin|(optimizer|scheduler|scaler|rng_state\w*)\.pth?)")


class OtherModel(InputError):
    def __init__(self, repo: str, reason: str) -> None:
        owner, slash, name = repo.rpartition("/")
        ending = "-2" if name.lower().endswith("-mlx") else "-mlx"
        instead = owner + slash + name[: _LONGEST_NAME - len(ending)].rstrip("-.") + ending
        super().__init__(f"{repo} {reason}, so it is left alone. Publish to another repo, such as {instead}.")


class Remote:
    """A repo at one commit. Its methods raise the Hub client's errors, for `retried` to judge."""

    def __init__(self, repo: str, commit: str | None) -> None:
        self.repo, self.commit = repo, commit
        tree = hub.HfApi().list_repo_tree(repo, revision=commit, recursive=True)
        self.files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
        self._read = cache(self._start)

    @classmethod
    def at_head(cls, repo: str) -> "Remote | None":
        """None if there is no such repo, or none that this login may see."""
        try:
            return cls(repo, hub.HfApi().model_info(repo).sha)
        except errors.RepositoryNotFoundError:
            return None

    def stale(self, sent: Collection[str]) -> list[str]:
        """The earlier model's files that the new one does not overwrite."""
        others = self.files.keys() - {*sent, ".gitattributes"}
        return sorted(others & replaced_files(self.files, self._read)) if others else []

    def warn_of_strays(self, sent: Collection[str]) -> None:
        """mlx-lm loads every `model*.safetensors`, but such a file is not ours to delete."""
        for name in sorted(self.files.keys() - {*sent, *self.stale(sent)}):
            if re.fullmatch(r"model[^/]*\.safetensors", name):
                notice(f"Warning: {name} stays in {self.repo}, where mlx-lm takes it for weights. Rename it.")

    def refuse_other_model(self) -> None:
        if name := self._other_model():
            raise OtherModel(self.repo, f"holds a model that is not an MLX folder ({name})")

    def _other_model(self) -> str | None:
        if name := next(filter(_OTHER_MODEL.fullmatch, self.files), None):
            return name
        config = as_config(self._read(CONFIG)) if CONFIG in self.files else {}
        weights = weight_files(self.files, self._read)
        if weights and isinstance(config.get("quantization"), dict):
            return None
        formats = {name: self._format(name) for name in _one_of_each_set(weights)}
        for name, found in formats.items():
            # Weights that cannot be read are still someone's model, if a config describes them.
            if found != "mlx" and (found is not None or config):
                return name
        if "mlx" in formats.values():
            return None
        for name in _one_of_each_set(self.files.keys() - weights):
            is_tensors = _TENSORS.fullmatch(name) and not _TRAINER_STATE.fullmatch(name)
            if is_tensors and (PurePosixPath(name).suffix != ".safetensors" or self._is_weights(name)):
                return name
        return None

    def _is_weights(self, name: str) -> bool:
        """An MLX model in a subfolder keeps its own config, but an adapter would lose its card."""
        found = self._format(name)
        has_config = "/" in name and str(PurePosixPath(name).with_name(CONFIG)) in self.files
        return found is not None and not (found == "mlx" and has_config)

    def _format(self, name: str) -> str | None:
        """The framework that a safetensors file names, which may be none. None for any other file."""
        end = _LENGTH_BYTES + int.from_bytes(self._start(name, _LENGTH_BYTES), "little")
        if end > min(self.files[name].size, MAX_TEXT_BYTES):
            return None
        metadata = as_config(self._start(name, end)[_LENGTH_BYTES:]).get("__metadata__")
        return str(metadata.get("format")) if isinstance(metadata, dict) else ""

    def _start(self, name: str, most: int = MAX_TEXT_BYTES) -> bytes:
        """A file's first bytes. A mirror may ignore the range, and so the reading stops by itself."""
        if not (size := min(most, self.files[name].size)):
            return b""
        url = hub.hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
            if not response.is_success:
                response.read()
            hf_raise_for_status(response)
            return next(response.iter_bytes(size), b"")


def _one_of_each_set(names: Collection[str]) -> list[str]:
    """One tool wrote all the shards of a numbered set."""
    return sorted({re.sub(r"-\d+-of-", "", name): name for name in sorted(names, reverse=True)}.values())
