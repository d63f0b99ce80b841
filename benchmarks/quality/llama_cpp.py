"""Quantize a Llama checkpoint with llama.cpp and an importance matrix, and read the weights back."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file


class LlamaCpp:
    def __init__(self, source: Path, calibration: Path, work: Path, pre_tokenizer: str) -> None:
        """The source needs a byte-level BPE tokenizer, which llama.cpp knows as `pre_tokenizer`."""
        self._source, self._work = source, work
        self._config = json.loads((source / "config.json").read_text())
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        self._floats, self._importance = work / "source.gguf", work / f"{calibration.stem}.imatrix.gguf"
        if not self._importance.exists():
            self._write_floats(pre_tokenizer)
            files = ["-m", self._floats, "-f", calibration, "-o", self._importance]
            _run("llama-imatrix", *files, "-c", 512, "--chunks", 34, "--no-ppl", "--parse-special")

    def quantize(self, kind: str, names: list[str]) -> tuple[dict[str, torch.Tensor], int]:
        """The named weights as `kind` ("Q4_K_M", "Q4_0 pure") stores them, and the bytes of all tensors."""
        output = self._work / "quantized.gguf"
        kind, _, pure = kind.partition(" ")
        flags = ["--imatrix", self._importance, *(["--pure"] if pure else [])]
        _run("llama-quantize", *flags, self._floats, output, kind)
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(output).tensors}
        weights = {}
        for name in names:
            tensor = stored[self._gguf_name(name)]
            values = np.array(gguf.dequantize(tensor.data, tensor.tensor_type))
            weights[name] = torch.from_numpy(values[self._row_order(name, len(values)).argsort()])
        return weights, sum(int(tensor.n_bytes) for tensor in stored.values())

    def _gguf_name(self, name: str) -> str:
        return self._names.get_name(name, try_suffixes=(".weight",))

    def _row_order(self, name: str, rows: int) -> np.ndarray:
        """llama.cpp's RoPE turns neighbours, and transformers' turns the two halves of a head."""
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return np.arange(rows)
        return np.arange(rows).reshape(-1, 2, self._head_size // 2).swapaxes(1, 2).reshape(-1)

    @property
    def _head_size(self) -> int:
        return self._config["hidden_size"] // self._config["num_attention_heads"]

    def _write_floats(self, pre_tokenizer: str) -> None:
        config, writer = self._config, gguf.GGUFWriter(self._floats, "llama")
        add_sizes(writer, config)
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_rope_dimension_count(self._head_size)

        tokenizer = json.loads((self._source / "tokenizer.json").read_text(encoding="utf-8"))
        special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        ids = tokenizer["model"]["vocab"] | special
        tokens = sorted(ids, key=ids.__getitem__)
        merges = tokenizer["model"]["merges"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(
            [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
        )
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
        writer.add_bos_token_id(config["bos_token_id"])
        writer.add_eos_token_id(config["eos_token_id"])
        writer.add_add_bos_token(False)

        for file in sorted(self._source.glob("*.safetensors")):
            for name, tensor in load_file(file).items():
                values = tensor.float().numpy()
                writer.add_tensor(self._gguf_name(name), values[self._row_order(name, len(values))])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{command} failed:\n{result.stderr[-2000:]}")
