"""The files of sentence-transformers: what they make of a model, and the steps around its network.

A config alone does not tell an embedding model or a reranker from a language model. So `with_task` reads
these files, and puts what they say into the config, where a family can see it.
"""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mlx_assay.checkpoint.companions import MODULES
from mlx_assay.checkpoint.formats.pickled import read_pickled
from mlx_assay.checkpoint.formats.safetensors import read_header
from mlx_assay.checkpoint.reader import Checkpoint
from mlx_assay.checkpoint.templates import stored_templates
from mlx_assay.checkpoint.text import Config, parse_object, read_text
from mlx_assay.errors import InputError

TASK = "model_task"
"""`embedding` or `reranking`. A folder keeps this key."""
PIPELINE = "sentence_pipeline"
"""A `SentenceSteps`. It is read from the files each time, and never stored."""
SETTINGS, POOLING = "config_sentence_transformers.json", "1_Pooling/config.json"
TEXT_SETTINGS = "sentence_bert_config.json"

ENCODERS = ("bert", "xlm-roberta", "modernbert")
FAMILIES = {"embedding": (*ENCODERS, "qwen3", "gemma3_text"), "reranking": (*ENCODERS, "qwen3")}
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_OTHER_FLAGS = {
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "sqrt": "pooling_mode_mean_sqrt_len_tokens",
}
# PyTorch's classes, and mlx.nn's functions.
_ACTIVATIONS = {"Identity": "", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "Sigmoid": "sigmoid"}
_ORDERS = {
    "embedding": r"Transformer Pooling( Dense)*( Normalize)?",
    "reranking": r"Transformer( LogitScore)?",
}
_UNREAD_SETTINGS = ("config_args", "config_kwargs", "query_length", "document_length", "query_expansion")
_MOST_TOKENS = 1 << 20


@dataclass(frozen=True)
class DenseStep:
    path: str
    inputs: int
    outputs: int
    bias: bool
    activation: str
    """A function of mlx.nn, or empty."""


@dataclass(frozen=True)
class SentenceSteps:
    """What happens to a text before the network, and to the network's states after it."""

    max_tokens: int = 512
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lowers: bool = False
    wording: str = "plain"
    """`plain`, the chat template with `flat` or `structured` messages, or `qwen`'s reranking prompt."""
    template_options: Config = field(default_factory=dict)
    pooling: str = "mean"
    pooling_path: str | None = None
    """None if no file gives the pooling."""
    dense: tuple[DenseStep, ...] = ()
    normalizes: bool = False
    dimensions: int | None = None
    """A vector is cut to this length."""
    answers: tuple[int, ...] = ()
    """A generative reranker's score is the logit of the first of these tokens, less that of any second."""
    score_activation: str = ""

    @classmethod
    def of(cls, config: Config) -> "SentenceSteps":
        values = config.get(PIPELINE, {})
        return cls(**values | {"dense": tuple(DenseStep(**step) for step in values.get("dense", ()))})

    def prompt_for(self, kind: str) -> str:
        """For a `query` or a `document`."""
        names = (kind,) if kind == "query" else (kind, "passage", "corpus")
        return next((self.prompts[name] for name in names if name in self.prompts), self.default_prompt)


def task_in(checkpoint: Checkpoint) -> str | None:
    """`embedding` or `reranking`, if the checkpoint says that it is for one, whatever its family."""
    config, files = checkpoint.config, checkpoint.source.files
    if config.get(TASK) in tuple(FAMILIES):
        return config[TASK]
    model_type, architectures = config.get("model_type"), str(config.get("architectures") or "Model'")
    if "ForSequenceClassification" in architectures and POOLING not in files:
        heads = [tensor for name, tensor in checkpoint.tensors.items() if re.match(r"classifier\.", name)]
        return (
            "reranking" if model_type in ENCODERS and any(each.shape[:1] == (1,) for each in heads) else None
        )
    if MODULES in files:
        is_scorer = checkpoint.json(SETTINGS).get("model_type") == "CrossEncoder"
        return "reranking" if is_scorer or "LogitScore" in dict(_modules(checkpoint)) else "embedding"
    if POOLING in files or (
        model_type in ENCODERS and "Model'" in architectures and "LMHead" not in architectures
    ):
        return "embedding"
    return "reranking" if model_type == "qwen3" and _calls_itself_reranker(checkpoint) else None


def _calls_itself_reranker(checkpoint: Checkpoint) -> bool:
    """Qwen's first rerankers have a chat model's very files. Only their cards tell."""
    if _has_pair_template(checkpoint):
        return True
    if "README.md" not in checkpoint.source.files:
        return False
    card = checkpoint.source.read("README.md", 0, 1 << 14).decode(errors="replace").lstrip("\ufeff \r\n")
    metadata = card[3:].partition("\n---")[0] if card.startswith("---") else ""
    return re.search(r"^pipeline_tag:\s*['\"]?text-ranking\b", metadata, re.MULTILINE) is not None


def _has_pair_template(checkpoint: Checkpoint) -> bool:
    """Whether the chat template takes messages with the roles `query` and `document`."""
    texts = (str(template.text) for template in stored_templates(checkpoint))
    return any(all(re.search(f"[\"']{role}[\"']", text) for role in ("query", "document")) for text in texts)


def with_task(checkpoint: Checkpoint, known: str | None = None) -> Checkpoint:
    """With `TASK` and `PIPELINE` in its config, and its Dense modules among its tensors.

    Any other kind of model, or a family that is not in `FAMILIES`, is left as it is. `known` is the task
    that a report found, which another tool's folder may not show.
    """
    task = known or task_in(checkpoint)
    if task not in FAMILIES or checkpoint.config.get("model_type") not in FAMILIES[task]:
        return checkpoint
    told = {TASK: task, PIPELINE: asdict(read_steps(checkpoint, task))}
    return replace(with_dense_tensors(checkpoint), config=checkpoint.config | told)


def with_task_of(folder: Checkpoint, source: Config) -> Checkpoint:
    """A folder with its source's task and steps, whatever its own files say or have lost."""
    if PIPELINE not in source:
        return folder
    told = {key: source[key] for key in (TASK, PIPELINE)}
    return replace(with_dense_tensors(folder), config=folder.config | told)


def is_dense_file(name: str) -> bool:
    return re.fullmatch(r"\d{1,3}_Dense/model\.safetensors", name) is not None


def with_dense_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """They get the names that mlx-vlm gives them, such as `2_Dense.linear.weight`."""
    source, tensors, shard_of = checkpoint.source, dict(checkpoint.tensors), dict(checkpoint.shard_of)
    for file in sorted(source.files):
        if found := re.fullmatch(r"(\d+_Dense)/(model\.safetensors|pytorch_model\.bin)", file):
            if file.endswith(".bin") and f"{found[1]}/model.safetensors" in source.files:
                continue
            held = read_pickled(source, file) if file.endswith(".bin") else read_header(source, file)[0]
            tensors |= {f"{found[1]}.{name}": tensor for name, tensor in held.items()}
            shard_of |= {f"{found[1]}.{name}": file for name in held}
    return replace(checkpoint, tensors=tensors, shard_of=shard_of)


def read_steps(checkpoint: Checkpoint, task: str) -> SentenceSteps:
    """Raises InputError for a step that mlx-vlm cannot take, or a file that is damaged."""
    modules = _modules(checkpoint)
    kinds = " ".join(kind for kind, _ in modules)
    if modules and (not re.fullmatch(_ORDERS[task], kinds) or modules[0][1]):
        raise InputError(
            f"{MODULES} has the steps {kinds.replace(' ', ', ')[:200]}, which no stock runtime takes. "
            "An embedding model may have Pooling, Dense and Normalize after its Transformer, and a reranker "
            "LogitScore."
        )
    name = next((n for n in checkpoint.source.files if re.fullmatch(r"sentence_[\w-]+_config\.json", n)), "")
    text, settings = checkpoint.json(name), checkpoint.json(SETTINGS)
    if unread := [key for key in _UNREAD_SETTINGS if text.get(key)]:
        raise InputError(f"{name} sets {unread[0]}, which no stock runtime reads. Save the model without it.")
    given = _typed(SETTINGS, settings, "prompts", dict) or {}
    prompts = {key: prompt for key in given if (prompt := _typed(SETTINGS, given, key, str))}
    message = (_typed(name, text, "modality_config", dict) or {}).get("message")
    is_structured = isinstance(message, dict) and message.get("format") == "structured"
    processing = _typed(name, text, "processing_kwargs", dict) or {}
    options = _typed(name, processing, "chat_template", dict) or {}
    pipeline = SentenceSteps(
        max_tokens=_max_tokens(checkpoint, name, text),
        prompts=prompts,
        default_prompt=prompts.get(str(settings.get("default_prompt_name")), ""),
        lowers=bool(text.get("do_lower_case")),
        wording="plain" if message is None else "structured" if is_structured else "flat",
        template_options={key: value for key, value in options.items() if key != "restore_suffix"},
    )
    if task == "reranking":
        return _with_scoring(pipeline, checkpoint, dict(modules), settings)
    pooling_path = dict(modules).get("Pooling", POOLING.partition("/")[0])
    pooling = checkpoint.json(f"{pooling_path}/config.json")
    return replace(
        pipeline,
        pooling=_pooling_mode(pooling, has_prompts=bool(prompts)),
        pooling_path=pooling_path if pooling else None,
        dense=tuple(_dense_step(checkpoint, path) for kind, path in modules if kind == "Dense"),
        normalizes=kinds.endswith("Normalize"),
        dimensions=_typed(SETTINGS, settings, "truncate_dim", int),
    )


def _modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The class and the folder of each step. A class of the checkpoint's own keeps its whole name."""
    if MODULES not in checkpoint.source.files:
        return []
    text = read_text(checkpoint.source.path(MODULES))
    listed, modules = parse_object(f'{{"modules": {text}}}', MODULES)["modules"], []
    for entry in listed if isinstance(listed, list) else [None]:
        match entry:
            case {"type": str(kind), "path": str(path)} if re.fullmatch(r"(\d{1,3}_\w{1,80})?", path):
                modules.append((re.sub(r"^sentence_transformers\..*\.", "", kind), path))
            case _:
                raise InputError(
                    f"{MODULES} must list steps, each with a type and a path. Download it again."
                )
    return [module for module in modules if module[0] != "Dropout"]


def _typed(file: str, values: Config, key: str, kind: type) -> Any:
    value = values.get(key)
    if value is not None and (type(value) is not kind or (isinstance(value, int) and value < 0)):
        raise InputError(f"In {file}, {key[:80]} cannot be {value!r:.40}. Mend it or download it again.")
    return value


def learned_positions(config: Config) -> int | None:
    """The longest text that a table of positions allows. XLM-RoBERTa's count on from the padding's id."""
    if (model_type := config.get("model_type")) not in ("bert", "xlm-roberta"):
        return None
    rows = _typed("config.json", config, "max_position_embeddings", int) or 512
    return (
        rows if model_type == "bert" else rows - 1 - (_typed("config.json", config, "pad_token_id", int) or 1)
    )


def _max_tokens(checkpoint: Checkpoint, name: str, text: Config) -> int:
    config = checkpoint.config
    own: Any = checkpoint.json("tokenizer_config.json").get("model_max_length")
    positions = _typed("config.json", config, "max_position_embeddings", int) or _MOST_TOKENS
    arguments = (
        _typed(name, text, "processor_kwargs", dict) or _typed(name, text, "tokenizer_args", dict) or {}
    )
    asked = _typed(name, arguments, "model_max_length", int) or _typed(name, text, "max_seq_length", int)
    usual = min(own if type(own) in (int, float) and own > 1 else positions, positions)
    return int(min(asked or usual, learned_positions(config) or _MOST_TOKENS))


def _pooling_mode(pooling: Config, *, has_prompts: bool) -> str:
    flagged = [mode for mode, flag in (POOLING_FLAGS | _OTHER_FLAGS).items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in POOLING_FLAGS:
        raise InputError(
            f"This model pools by {mode[:80]}, which no stock runtime does. "
            f"They take one of {', '.join(POOLING_FLAGS)}."
        )
    if has_prompts and mode != "lasttoken" and pooling.get("include_prompt") is False:
        raise InputError("This model leaves the prompt out of its pooling, which no stock runtime does.")
    return mode


def _dense_step(checkpoint: Checkpoint, path: str) -> DenseStep:
    name = f"{path}/config.json"
    values = checkpoint.json(name)
    inputs, outputs = (_typed(name, values, key, int) for key in ("in_features", "out_features"))
    if not (inputs and outputs):
        raise InputError(f"The Dense module {path} is lost: {name} is missing, or gives no sizes.")
    if values.get("use_residual") or values.get("module_input_name") not in (None, "sentence_embedding"):
        raise InputError(f"{name} is no plain Dense module on the pooled vector, and no other converts.")
    activation = _activation(values.get("activation_function", "torch.nn.Tanh"))
    return DenseStep(path, inputs, outputs, bool(values.get("bias", True)), activation)


def _activation(name: object) -> str:
    package, _, kind = str(name).rpartition(".")
    if not package.startswith("torch.") or kind not in _ACTIVATIONS:
        raise InputError(
            f"The activation {name!s:.80} is none of {', '.join(_ACTIVATIONS)}, and no other converts."
        )
    return _ACTIVATIONS[kind]


def _with_scoring(
    pipeline: SentenceSteps, checkpoint: Checkpoint, paths: dict[str, str], settings: Config
) -> SentenceSteps:
    config = checkpoint.config
    nested = _typed("config.json", config, "sentence_transformers", dict) or {}
    named = settings.get("activation_fn") or nested.get("activation_fn")
    named = named or config.get("sbert_ce_default_activation_function") or "torch.nn.Sigmoid"
    pipeline = replace(pipeline, score_activation=_activation(named))
    if config.get("model_type") in ENCODERS:
        return pipeline
    if _has_pair_template(checkpoint) and not paths:
        pipeline = replace(pipeline, wording="flat")
    elif not _has_pair_template(checkpoint) and (not paths or pipeline.wording != "plain"):
        pipeline = replace(pipeline, wording="qwen")
    if "LogitScore" not in paths:
        return replace(pipeline, answers=_yes_and_no(checkpoint))
    name = f"{paths['LogitScore']}/config.json"
    yes, no = (_typed(name, checkpoint.json(name), f"{key}_token_id", int) for key in ("true", "false"))
    if yes is None:
        raise InputError(f"The tokens that give the score are lost: {name} is missing, or names none.")
    return replace(pipeline, answers=(yes,) if no is None else (yes, no))


def _yes_and_no(checkpoint: Checkpoint) -> tuple[int, ...]:
    from tokenizers import Tokenizer

    ids = [checkpoint.json("vocab.json").get(word) for word in ("yes", "no")]
    if None in ids and "tokenizer.json" in checkpoint.source.files:
        try:
            tokenizer = Tokenizer.from_str(read_text(checkpoint.source.path("tokenizer.json")))
        except Exception as error:  # The library raises plain Exception.
            raise InputError("tokenizer.json is damaged. Download it again.") from error
        ids = [tokenizer.token_to_id(word) for word in ("yes", "no")]
    if len(answers := tuple(token for token in ids if type(token) is int)) < 2:
        raise InputError("This reranker answers yes or no, and its tokenizer lacks those. Copy in its own.")
    return answers
