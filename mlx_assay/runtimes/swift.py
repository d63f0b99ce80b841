"""What mlx-swift-lm's loader would make of a folder. Swift is never run here.

These facts are from its source at commit 14414441: the two model factories, `BaseConfiguration.swift`,
`RoPEUtils.swift`, MLXEmbedders and the models that are named below.
"""

from collections.abc import Collection, Iterator

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import context_length
from mlx_assay.checkpoint.formats.sentence import POOLING, POOLING_FLAGS, TASK, SentenceSteps
from mlx_assay.models.retrieval.family import has_other_dense

_TEXT_TYPES = """
    acereason afmoe apertus baichuan_m1 bailing_moe bitnet cohere deepseek_v2 deepseek_v3 ernie4_5 exaone4
    falcon_h1 gemma gemma2 gemma3 gemma3_text gemma3n gemma4 gemma4_text gemma4_unified glm4 glm4_moe
    glm4_moe_lite gpt_oss granite granitemoehybrid helium hunyuan_v1_dense internlm2 jamba lfm2 lfm2_moe
    lille-130m llama mamba2 mimo mimo_v2_flash minicpm minimax mistral mistral3 mixtral nanbeige nanochat
    nemotron_h nemotron_labs_diffusion olmo2 olmo3 olmoe openelm phi phi3 phimoe qwen2 qwen3 qwen3_5
    qwen3_5_moe qwen3_5_text qwen3_moe qwen3_next smollm3 starcoder2
"""
_VISION_TYPES = """
    fastvlm gemma3 gemma4 gemma4_unified glm_ocr idefics3 lfm2-vl lfm2_vl llava_qwen2 mistral3 muse_glimmer
    paligemma pixtral qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm
"""
_EMBEDDING_TYPES, _RERANKING_TYPES = "bert xlm-roberta qwen3 gemma3_text", "bert xlm-roberta qwen3"
_LLAMAS = ("llama", "mistral")
_LLAMA_KEYS = (
    *("hidden_size", "num_hidden_layers", "intermediate_size"),
    *("num_attention_heads", "rms_norm_eps", "vocab_size"),
)
_NO_WINDOW = (*_LLAMAS, "qwen2", "qwen3", "phi3")
# The kinds of RoPE scaling that a definition applies. Llama's refuses any other, and these two ignore it.
_SCALINGS = {"qwen2": ("linear",), "phi3": ("linear", "su", "longrope")}
_LLAMA_SCALINGS = ("linear", "llama3")
# Under `quantization`, any other key must hold a module's width, or a boolean.
_QUANTIZATION_KEYS = ("group_size", "bits", "mode", "quant_method", "linear_class", "quantization_mode")


def has_family(config: Config, task: str) -> bool:
    types = {"text": _TEXT_TYPES, "embedding": _EMBEDDING_TYPES, "reranking": _RERANKING_TYPES}
    return config["model_type"] in types.get(task, _VISION_TYPES).split()


def embedder_obstacles(folder: Checkpoint) -> Iterator[str]:
    """Those of MLXEmbedders alone. `folder` has been through `with_task`."""
    config, steps, pooling = folder.config, SentenceSteps.of(folder.config), folder.json(POOLING)
    is_bert = config["model_type"] in ("bert", "xlm-roberta")
    if is_bert and config.get("hidden_act", "gelu") != "gelu":
        yield "runs gelu in place of this model's activation"
    if config[TASK] != "embedding":
        return
    if not (pooling.get(POOLING_FLAGS[steps.pooling]) and "word_embedding_dimension" in pooling):
        yield f"needs {POOLING}, with word_embedding_dimension and a pooling_mode_ flag"
    if is_bert and not any(name.endswith("pooler.dense.weight") for name in folder.tensors):
        yield "needs BERT's pooler, which the folder lacks"
    elif is_bert and steps.pooling == "cls":
        yield "gives the pooler's output for the first token's state, unless the app pools by .first"
    if has_other_dense(config):
        yield "has other Dense modules than this model"


def obstacles(config: Config, files: Collection[str]) -> Iterator[str]:
    """Each reason why it would refuse the folder or compute something else, without the subject."""
    if "tokenizer.json" not in files:
        yield "needs tokenizer.json, which the folder lacks"
    if config.get("model_file"):
        yield "ignores model_file"
    if isinstance(quantization := config.get("quantization"), dict):
        modules = {key: value for key, value in quantization.items() if key not in _QUANTIZATION_KEYS}
        for key, width in ({"the default": quantization} | modules).items():
            if not (
                isinstance(width, bool)
                or (isinstance(width, dict) and width.keys() >= {"bits", "group_size"})
            ):
                yield f"needs bits and group_size for {key} under quantization"
    yield from _definition_obstacles(config)


def _definition_obstacles(config: Config) -> Iterator[str]:
    family, window, kinds = config["model_type"], config.get("sliding_window"), config.get("layer_types")
    slides = (
        "sliding_attention" in kinds
        if kinds
        else family != "llama" and config.get("use_sliding_window", True)
    )
    if family in _NO_WINDOW and slides and isinstance(window, int) and window < context_length(config):
        yield f"ignores the sliding window, and so departs past {window:,} tokens"
    scaling = config.get("rope_scaling")
    kind = (scaling.get("type") or scaling.get("rope_type")) if isinstance(scaling, dict) else None
    if family in _LLAMAS:
        if missing := [key for key in _LLAMA_KEYS if config.get(key) is None]:
            yield f"needs {missing[0]} in config.json"
        if isinstance(scaling, dict) and (kind not in _LLAMA_SCALINGS or "factor" not in scaling):
            yield "takes only linear or llama3 RoPE scaling for this family, with a factor"
    elif family in _SCALINGS and kind not in (None, "default", *_SCALINGS[family]):
        yield f"ignores {kind} RoPE scaling for this family"
