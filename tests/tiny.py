"""Tiny random checkpoints, saved by transformers, and the oracles that tests compare with."""

import json

import mlx.core as mx
import numpy as np
import torch
import transformers
from click.testing import CliRunner
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlx_assay.cli import cli
from tests import chance

SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
IDS = np.random.default_rng(0).integers(6, 262, (1, 48))


def save_tokenizer(folder):
    """One token a byte, after six special ones."""
    special = ["<s>", "</s>", "<pad>", "<|user|>", "<|assistant|>", "<|system|>"]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


@torch.no_grad()
def randomize(model, seed=0):
    """Weights that keep activations near 1, so that a wrong RoPE, mask or norm moves the logits."""
    generator = torch.Generator().manual_seed(chance.seed(seed))
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(
                noise / weight[0].numel() ** 0.5 if weight.ndim == 4 else noise / weight.shape[-1] ** 0.5
            )
        else:
            weight.add_(0.1 * noise)
        if chance.NUDGE:
            weight.copy_(torch.from_numpy(chance.nudged(weight.detach().float())))
    return model


def save_model(folder, model_type="llama", *, dtype=torch.float32, seed=0, shard_size="5GB", **overrides):
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | overrides))
    torch.manual_seed(chance.seed(seed))
    model = randomize(transformers.AutoModelForCausalLM.from_config(config), seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def edit_json(path, *, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


@torch.no_grad()
def torch_logits(folder, ids=IDS):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model.eval()(torch.tensor(ids)).logits.numpy()


def stock_logits(folder, ids=IDS):
    """Float32 logits from stock mlx-lm, with quantized weights expanded exactly."""
    from mlx_lm.utils import dequantize_model, load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(dequantize_model(model)(mx.array(ids)))


def run(*arguments):
    """The command, in this process. An exception that would be a traceback fails the test."""
    return CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)
