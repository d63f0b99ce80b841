"""The Family of an embedding model or a reranker. mlx-vlm opens its folder."""

import re
from collections.abc import Iterator
from typing import Any

import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.formats.sentence import (
    ENCODERS,
    FAMILIES,
    PIPELINE,
    POOLING,
    POOLING_FLAGS,
    TASK,
    SentenceSteps,
)
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.models.family import Deviation, Family, Role, role_by_name
from mlx_assay.models.retrieval.bert import Bert, spelled_bert
from mlx_assay.models.retrieval.decoders import DecoderRetriever, gemma_deviations, has_gemmas_dense
from mlx_assay.models.retrieval.modernbert import ModernBert, modernbert_deviations, spelled_modernbert
from mlx_assay.models.text.config import stock_config


def retrieval_family(config: Config) -> Family | None:
    """For a config that `with_task` has read. An encoder is never anything else, and so needs no mark."""
    model_type, task = config["model_type"], config.get(TASK)
    if not (model_type in ENCODERS or (task in tuple(FAMILIES) and model_type in FAMILIES[str(task)])):
        return None
    return Family(
        (model_type,),
        _build,
        _translate_config,
        _role,
        _reference,
        None,
        _deviations,
        task="reranking" if task == "reranking" else "embedding",
        json_files=_json_files,
    )


def _build(config: Config) -> nn.Module:
    classes = {"bert": Bert, "xlm-roberta": Bert, "modernbert": ModernBert}
    return classes.get(config["model_type"], DecoderRetriever)(config)


def _translate_config(checkpoint: Checkpoint) -> Config:
    config = {key: value for key, value in checkpoint.config.items() if key != "_name_or_path"}
    if config["model_type"] in ENCODERS:
        return spelled_modernbert(config) if config["model_type"] == "modernbert" else spelled_bert(config)
    config = stock_config(checkpoint)
    return config | (
        {"rope_global_base_freq": config["rope_theta"]} if "gemma" in config["model_type"] else {}
    )


def _role(path: str) -> Role:
    """What follows the pooling is small, and all of its error reaches the result."""
    return "projector" if re.match(r"(dense|pooler|classifier|head)(\.|$)", path) else role_by_name(path)


def _reference(checkpoint: Checkpoint) -> Any:
    from mlx_assay.models.retrieval.pytorch import reference_model

    return reference_model(checkpoint)


def has_other_dense(config: Config) -> bool:
    """Whether its Dense modules, or their lack, are not those of mlx-vlm's definition."""
    is_gemma = config["model_type"] == "gemma3_text"
    return not has_gemmas_dense(config) if is_gemma else bool(SentenceSteps.of(config).dense)


def _deviations(config: Config) -> Iterator[Deviation]:
    if config["model_type"] == "modernbert":
        yield from modernbert_deviations(config)
    if config["model_type"] == "gemma3_text":
        yield from gemma_deviations(config)
    if has_other_dense(config):
        words = (
            "has other Dense modules than this model, so it opens the folder only as the card's snippet does"
        )
        yield Deviation("dense", "mlx-vlm", words)


def _json_files(checkpoint: Checkpoint, config: Config) -> dict[str, Config]:
    """Swift reads only the older spelling of the pooling file. Every reader knows that one."""
    files = {CONFIG: {key: value for key, value in config.items() if key != PIPELINE}}
    if config[TASK] == "embedding":
        flags = {flag: mode == SentenceSteps.of(config).pooling for mode, flag in POOLING_FLAGS.items()}
        files[POOLING] = {"word_embedding_dimension": config["hidden_size"], **flags}
    return files
