"""Tiny random embedding models, rerankers and Whisper, saved by sentence-transformers and transformers."""

import json
import re

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx_audio import audio_io
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, pre_tokenizers, processors

from mlx_assay.tasks.speech import RATE, read_clips
from tests import chance, tiny

WIDTH, MAX_TOKENS = 64, 48
SIZES = tiny.SIZES | {"hidden_size": WIDTH, "intermediate_size": 128, "max_position_embeddings": 96}
SETTINGS = {
    "modernbert": {
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 0,
        "sep_token_id": 1,
    },
    "qwen3": {"head_dim": 16},
    "gemma3_text": {
        **{"head_dim": 16, "query_pre_attn_scalar": 16, "use_bidirectional_attention": True},
        **{"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    },
}
PROMPTS = {"query": 'Q "{x}": ', "document": "D: "}
PAIR_TEMPLATE = (
    "{% for m in messages if m.role == 'query' %}<|user|>{{ m.content }}{% endfor %}"
    "{% for m in messages if m.role == 'document' %} / {{ m.content }}{% endfor %}</s><|assistant|>"
)
HEADS = [[1, 0], [0, 1]]
TEXTS = [
    "A short one.",
    "A text that runs on and on, until it is well past the model's truncation.",
    "Ünï 字",
]


def save_network(folder, auto, model_type, template=None, **overrides):
    config = transformers.AutoConfig.for_model(
        model_type, **(SIZES | SETTINGS.get(model_type, {}) | overrides)
    )
    torch.manual_seed(chance.seed(0))
    tiny.randomize(auto.from_config(config)).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["yes", "no"])
    is_bert = model_type == "bert"
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", f"<s> $A </s> $B:{int(is_bert)} </s>:{int(is_bert)}", [("<s>", 0), ("</s>", 1)]
    )
    (folder / "chat_template.jinja").unlink()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"},
        model_max_length=overrides.get("max_position_embeddings", MAX_TOKENS),
        padding_side="left" if model_type == "qwen3" else "right",
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * is_bert],
        chat_template=template,
    ).save_pretrained(folder)
    return folder


def save_embedder(folder, model_type, pooling="mean", dense=(), *, normalizes=True, **overrides):
    """Each of `dense` is the keyword arguments of a Dense module."""
    network = save_network(
        folder.with_name(f"{folder.name}-net"), transformers.AutoModel, model_type, **overrides
    )
    steps = [Transformer(str(network), max_seq_length=40), Pooling(WIDTH, pooling)]
    steps += [tiny.randomize(Dense(**each)) for each in dense] + [Normalize()] * normalizes
    SentenceTransformer(modules=steps, prompts=PROMPTS, device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder


def save_reranker(folder, model_type, *, templated=True):
    if model_type != "qwen3":
        return save_network(folder, transformers.AutoModelForSequenceClassification, model_type, num_labels=1)
    if not templated:
        save_network(folder, transformers.AutoModelForCausalLM, model_type, max_position_embeddings=448)
        (folder / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
        return folder
    network = folder.with_name(f"{folder.name}-net")
    save_network(
        network, transformers.AutoModelForCausalLM, model_type, PAIR_TEMPLATE, tie_word_embeddings=True
    )
    CrossEncoder(str(network), device="cpu").save(str(folder), create_model_card=False)
    return folder


def save_whisper(folder, positions=100):
    """mlx-audio's `generate` needs all 1,500 positions, and each stage by itself runs with fewer."""
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary | {"<|endoftext|>": 256}, merges=[])
    names = "startoftranscript en translate transcribe startoflm startofprev nocaptions notimestamps"
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in names.split()]})
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(55)])
    halves = {"layers": 2, "attention_heads": 2, "ffn_dim": 4 * WIDTH}
    config = transformers.WhisperConfig(
        **{f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in halves.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256),
        **{"d_model": WIDTH, "vocab_size": len(tokenizer), "max_target_positions": 32},
        **{"max_source_positions": positions, "decoder_start_token_id": 257, "begin_suppress_tokens": None},
    )
    torch.manual_seed(chance.seed(0))
    model = tiny.randomize(transformers.WhisperForConditionalGeneration(config))
    for convolution in (model.model.encoder.conv1, model.model.encoder.conv2):
        convolution.weight.data /= convolution.in_channels**0.5
    model.save_pretrained(folder)
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    suppressed = {"suppress_tokens": list(range(257, 264)), "begin_suppress_tokens": [256]}
    tiny.edit_json(folder / "generation_config.json", alignment_heads=HEADS, **suppressed)
    return folder


def save_speech(path, seconds):
    audio_io.write(str(path), read_clips(None, seconds * RATE)[0].samples, RATE, format="wav")
    return path


def edit_weights(folder, change, name="model.safetensors"):
    """As another tool would have written it: with no record and no index."""
    weights = mx.load(str(folder / name))
    mx.eval(weights)
    change(weights)
    mx.save_safetensors(str(folder / name), weights, {"format": "mlx"})
    for ours in ("conversion.json", "model.safetensors.index.json"):
        (folder / ours).unlink(missing_ok=True)


def without_step(folder, kind):
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(
        json.dumps([step for step in listed if not step["type"].endswith(kind)])
    )


def run_card(card, folder):
    """The names that the card's snippet defines, with the folder in place of the repo."""
    [code] = re.findall(r"^```python\n(.*?)^```", card, re.DOTALL | re.MULTILINE)
    names = {}
    exec(code.replace('"someone/model"', repr(str(folder))), names)
    return names


def close(got, wanted):
    return np.abs(np.array(got) - wanted).max() <= 1e-4 * np.abs(wanted).max()
