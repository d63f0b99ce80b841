"""Adapters with random weights, saved by PEFT and by mlx-lm, and the logits that their makers give."""

import json

import mlx.core as mx
import numpy as np
import peft
import torch
import transformers
from mlx.utils import tree_flatten

from tests import tiny


def _torch_model(base):
    return transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def save_peft(folder, base, *, vocabulary=None, seed=1, **settings):
    """LoRA, or IA3 if `feedforward_modules` is given. Returns the logits of the model that was saved."""
    torch.manual_seed(seed)
    model = _torch_model(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    if "feedforward_modules" in settings:
        config = peft.IA3Config(task_type="CAUSAL_LM", **settings)
    else:
        settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | settings
        config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(model, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.03 * torch.randn(weight.shape))
    model.save_pretrained(folder)
    return model.eval()(torch.tensor(tiny.IDS)).logits.numpy()


@torch.no_grad()
def peft_logits(folder, base):
    model = peft.PeftModel.from_pretrained(_torch_model(base), folder)
    return model.eval()(torch.tensor(tiny.IDS)).logits.numpy()


def save_mlx_lm(folder, model_folder, *, layers=-1, kind="lora", **parameters):
    """As `mlx_lm.lora` saves one. Returns the logits of the model that was saved."""
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    mx.random.seed(1)
    model, _ = load_model(model_folder)
    model.freeze()
    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0} | parameters
    linear_to_lora_layers(model, layers, parameters, use_dora=kind == "dora")
    weights = {n: w + 0.03 * mx.random.normal(w.shape) for n, w in tree_flatten(model.trainable_parameters())}
    model.load_weights(list(weights.items()), strict=False)
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"model": str(model_folder), "fine_tune_type": kind, "num_layers": layers}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_parameters": parameters}))
    return np.array(model(mx.array(tiny.IDS)))


def mlx_lm_logits(folder, model_folder):
    from mlx_lm.tuner.utils import load_adapters
    from mlx_lm.utils import load_model

    model = load_adapters(load_model(model_folder)[0], folder)
    model.eval()
    return np.array(model(mx.array(tiny.IDS)))
