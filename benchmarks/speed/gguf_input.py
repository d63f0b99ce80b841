"""Write a checkpoint's bfloat16 tensors as GGUF, so that llama-quantize has the same work to time.

The file has no tokenizer, and does not run.
"""

from pathlib import Path

import gguf
import numpy as np

from benchmarks.quality.llama_cpp import add_sizes
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import Options

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "phimoe": gguf.MODEL_ARCH.PHIMOE,
}


def write_gguf(source: Path, output: Path) -> None:
    job = plan_job(source, None, Options())
    config = job.plan.config
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(output, gguf.MODEL_ARCH_NAMES[architecture])
    add_sizes(writer, config)
    if experts := config.get("num_local_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_logit_scale(config.get("logits_scaling", 1.0))
    for tensor in job.plan.tensors:
        name = tensor.name.replace("block_sparse_moe.switch_mlp", "mlp.experts")
        writer.add_tensor_info(
            names.get_name(name, try_suffixes=(".weight", ".bias")),
            tensor.shape,
            np.dtype("float16"),
            tensor.nbytes,
            raw_dtype=gguf.GGMLQuantizationType.BF16,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in job.plan.tensors:
        writer.write_tensor_data(job.weights[tensor.name].read().view(np.uint16))
    writer.close()
