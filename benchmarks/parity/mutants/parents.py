"""The sound folders that the mutation sweep starts from: four tiny random families, each in three forms."""

import argparse
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mlx_assay.convert import convert
from tests import tiny

CONTEXT, VOCABULARY = 512, 384
TEXT = Path(argparse.__file__).read_text(encoding="utf-8")[:20_000]

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e4}
_LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 128}
_WINDOW = {"sliding_window": 96, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3},
    "phi3": {"original_max_position_embeddings": CONTEXT},
    "mixtral": {"num_local_experts": 8, "intermediate_size": 64},
    "gemma3_text": _WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window_pattern": 2},
}
FORMS = ("float", "rounded", "calibrated")

_SPECIAL = ["<s>", "</s>", "<pad>", "<|turn|>", "<|end|>"]
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_WORDS = r"(?i:'s|'t|'re|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+"
_RICH_TEMPLATE = """{{- bos_token }}
{%- set system = messages[0].content if messages[0].role == 'system' else 'You are a careful assistant.' %}
{{- '<|turn|>system\\n' + system }}
{%- if tools %}
    {{- '\\n\\nYou may call these functions:' }}
    {%- for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}
    {{- '\\nPut each call between <tool_call> and </tool_call>.' }}
{%- endif %}
{{- '<|end|>\\n' }}
{%- for message in messages %}
    {%- if message.role == 'user' or (message.role == 'system' and not loop.first) %}
        {{- '<|turn|>' + message.role + '\\n' + message.content | trim + '<|end|>\\n' }}
    {%- elif message.role == 'assistant' %}
        {{- '<|turn|>assistant\\n' }}
        {%- if message.reasoning_content and loop.index0 >= messages | length - 2 %}
            {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}
        {%- endif %}
        {{- (message.content or '').split('</think>')[-1] }}
        {%- for call in message.tool_calls or [] %}
            {%- set tool_call = call.function %}
            {%- if not loop.first %}{{ '\\n' }}{% endif %}
            {{- '<tool_call>{"name": "' + tool_call.name + '", "arguments": ' }}
            {{- tool_call.arguments if tool_call.arguments is string else tool_call.arguments | tojson }}
            {{- '}</tool_call>' }}
        {%- endfor %}
        {{- '<|end|>\\n' }}
    {%- elif message.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|turn|>results' }}{% endif %}
        {{- '\\n' + message.content }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|end|>\\n' }}{% endif %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant\\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{% if message['content'] %}"
    "{{ '<|turn|>' + message['role'] + '\\n' + message['content'] + '<|end|>\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% else %}{{ eos_token }}{% endif %}"
)


def _byte_level() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    settings = {"special_tokens": _SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 8, show_progress=False, **settings)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(_MARKERS)
    return tokenizer


def _sentencepiece_like() -> Tokenizer:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=tokens, show_progress=False)
    learner.train_from_iterator(TEXT.lower().split(), trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = list(map(tuple, learned["merges"]))
    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, byte_fallback=True))
    tokenizer.pre_tokenizer = learner.pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


def _save_source(folder: Path, family: str) -> None:
    settings = _SIZES | {"max_position_embeddings": CONTEXT} | FAMILIES[family]
    dtype = torch.float16 if family == "mixtral" else torch.bfloat16
    tiny.save_model(folder, family, dtype=dtype, **settings)
    (folder / "chat_template.jinja").unlink()
    tokenizer = _sentencepiece_like() if family == "phi3" else _byte_level()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=_PLAIN_TEMPLATE if family == "phi3" else _RICH_TEMPLATE,
    ).save_pretrained(folder, save_jinja_files=family != "phi3")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[1, 4], do_sample=True, temperature=0.6)


def parent(work: Path, family: str, form: str) -> Path:
    """The folder, made on first use. Its source is `work / family`."""
    source, folder = work / family, work / f"{family}-{form}"
    if not source.exists():
        _save_source(source, family)
    if not folder.exists():
        (text := work / "calibration.txt").write_text(TEXT[:4096], encoding="utf-8")
        options = {
            "float": {},
            "rounded": {"bits": {"llama": 4, "phi3": 8, "mixtral": 4, "gemma3_text": 6}[family]},
            "calibrated": {"bits": 4, "method": "calibrated", "calibration": text},
        }
        convert(source, folder, **options[form])
    return folder
