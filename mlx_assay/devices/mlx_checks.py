"""Self-checks of MLX's GPU: rearranging tensors, running a model, and training an adapter."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from mlx_assay.devices.mlx_gpu import Results, comparison, draw
from mlx_assay.devices.trust import SelfCheck

Packing = tuple[int, int, str]
"""The group size, the bits and the mode, as `mx.quantize` takes them."""

USUAL_PACKING = (64, 4, "affine")
_PACKINGS = (
    *((group, bits, "affine") for group, bits in ((32, 2), (64, 3), (64, 4), (128, 5), (32, 6), (128, 8))),
    *((32, 4, "mxfp4"), (32, 8, "mxfp8"), (16, 4, "nvfp4")),
)
_SIZE, _VOCABULARY, _EXPERTS = 128, 96, 4
# MLX has one kernel for a long prompt, one for a few tokens, and one for a single token.
_CALLS = (37, 3, 1)


def tensor_checks() -> list[SelfCheck]:
    """For what a conversion computes besides rounding: expanding quantized tensors, and `sanitize`."""
    return [comparison("rearranging and expanding tensors", _tensors, "bfloat16")]


def model_checks(packings: Iterable[Packing | None], dtype: str) -> list[SelfCheck]:
    """For a model in this dtype whose layers are quantized in these ways. None stands for floats."""
    return [
        comparison(f"running {_layers(packing, dtype)}", partial(_logits, packing), dtype)
        for packing in packings
    ] + [comparison(f"running other layers and sampling in {dtype}", _other_layers, dtype)]


def checks_to_run(model: nn.Module) -> list[SelfCheck]:
    return model_checks(*_kinds_of_layer(model))


def training_checks(packings: Iterable[Packing | None], dtype: str) -> list[SelfCheck]:
    return [
        comparison(f"training on {_layers(packing, dtype)}", partial(_gradients, packing), dtype)
        for packing in packings
    ]


def checks_to_train(model: nn.Module) -> list[SelfCheck]:
    return [*checks_to_run(model), *training_checks(*_kinds_of_layer(model))]


def _kinds_of_layer(model: nn.Module) -> tuple[list[Packing | None], str]:
    packings = {
        (layer.group_size, layer.bits, layer.mode)
        for layer in model.modules()
        if "scales" in layer and hasattr(layer, "mode")
    }
    dtypes = {array.dtype for _, array in tree_flatten(model.parameters())}
    dtype = next((name for name in ("bfloat16", "float16") if getattr(mx, name) in dtypes), "float32")
    return [None, *sorted(packings)], dtype


def _layers(packing: Packing | None, dtype: str) -> str:
    if packing is None:
        return f"{dtype} layers"
    group_size, bits, mode = packing
    return f"{f'{bits}/{group_size}' if mode == 'affine' else mode} layers in {dtype}"


def _tensors(name: str) -> Results:
    dtype = getattr(mx, name)
    weights = draw(3, 10, 256).astype(dtype)
    halves = mx.split(weights, 2, axis=-1)
    results = {
        "a transposed copy": mx.contiguous(weights[1:, ::2].swapaxes(1, 2)),
        "a stack": mx.stack([mx.concatenate(halves[::-1], axis=1), mx.concatenate(halves, axis=1)]),
        "a sum": (weights.moveaxis(2, 1) + 1).astype(mx.float16),
    }
    for group_size, bits, mode in _PACKINGS:
        parts = mx.quantize(draw(10, 256), group_size, bits, mode=mode, stream=mx.cpu)
        parts = [part.astype(dtype) if part.dtype == mx.float32 else part for part in parts]
        settings = {"group_size": group_size, "bits": bits, "mode": mode, "dtype": dtype}
        results[f"mx.dequantize of {bits}-bit {mode}"] = mx.dequantize(*parts, **settings)
    return results


def _tiny_model(packing: Packing | None, dtype: str) -> nn.Module:
    """mlx-lm's own code for one dense block and one of experts."""
    from mlx_lm.models import qwen3_moe

    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), _SIZE)
    # Every token goes to every expert, so that rounding cannot tip a choice between them.
    experts = dict.fromkeys(("num_experts", "num_experts_per_tok"), _EXPERTS)
    config: dict[str, Any] = {
        "model_type": "qwen3_moe",
        "vocab_size": _VOCABULARY,
        "num_hidden_layers": 2,
        "mlp_only_layers": [0],
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100.0,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
    }
    # Both devices get the very same weights.
    with mx.stream(mx.cpu):
        model = qwen3_moe.Model(qwen3_moe.ModelArgs(**sizes, **experts, **config))
        _fill(model, tree_flatten(model.parameters()))
        if packing:
            nn.quantize(model, packing[0], packing[1], mode=packing[2])
        # Scales are rounded to bfloat16 in every dtype, so that only the arithmetic differs.
        model.set_dtype(mx.bfloat16)
        model.set_dtype(getattr(mx, dtype))
        mx.eval(model.parameters())
    return model


def _fill(model: nn.Module, parameters: Any) -> None:
    """Weights that keep activations near 1."""
    weights = []
    for seed, (name, old) in enumerate(parameters):
        values = draw(*old.shape, seed=seed)
        weights.append((name, values / 16 if values.ndim > 1 else 1 + values / 8))
    model.load_weights(weights, strict=False)


def _ids(rows: int, count: int) -> mx.array:
    return mx.array(np.random.default_rng(count).integers(_VOCABULARY, size=(rows, count)))


def _logits(packing: Packing | None, dtype: str) -> Results:
    from mlx_lm.models.cache import BatchKVCache, KVCache

    model, results = _tiny_model(packing, dtype), {}
    alone, padded = [KVCache(), KVCache()], [BatchKVCache([0, 5]), BatchKVCache([0, 5])]
    for count in _CALLS:
        results[f"a model's output for {count} tokens"] = model(_ids(1, count), cache=alone)
        results[f"a padded batch's output for {count} tokens"] = model(_ids(2, count), cache=padded)[:, -1]
    return results


def _other_layers(name: str) -> Results:
    """What the tiny model lacks: the layers of other families and of vision towers, pages, and sampling."""
    dtype = getattr(mx, name)
    x, scale = draw(2, 9, 64).astype(dtype), draw(64).astype(dtype)
    image, filters = draw(1, 12, 12, 3).astype(dtype), draw(8, 4, 4, 3).astype(dtype)
    heads = draw(1, 9, 2, 96).astype(dtype).swapaxes(1, 2)
    logits = draw(2, 5000)
    attend = partial(mx.fast.scaled_dot_product_attention, heads, heads, heads, scale=0.01)
    pages, slots = draw(5, 2, 16, 96).astype(dtype), mx.array([[3, 0], [3, 4]])
    pages[slots.flatten(), :, mx.array([1, 15, 2, 0])] = draw(4, 2, 96).astype(dtype)
    return {
        "layer norm": mx.fast.layer_norm(x, scale, scale[::-1], 1e-5),
        "GELU": nn.gelu(x) + nn.gelu_approx(x) + mx.tanh(x),
        "a product with a bias": mx.addmm(scale[:9], x[0], x[1].T),
        "a convolution": mx.conv2d(image, filters, stride=4),
        "a depthwise convolution": mx.conv1d(x, draw(64, 3, 1).astype(dtype), groups=64),
        "partial RoPE": mx.fast.rope(
            heads, 48, traditional=True, base=None, scale=1.0, offset=70, freqs=mx.arange(1.0, 25)
        ),
        "attention with no mask": attend(),
        "attention with sinks": attend(mask=draw(9, 9).astype(dtype), sinks=scale[:2]),
        "writing and reading pages": pages[slots[:, None], mx.arange(2)[:, None]],
        "argmax": mx.take_along_axis(logits, logits.argmax(-1, keepdims=True), -1),
        "argsort": mx.take_along_axis(logits, mx.argsort(logits, axis=-1), -1),
        "cumulative probabilities": mx.cumsum(mx.exp(logits - mx.logsumexp(logits, -1, keepdims=True)), -1),
    }


def _gradients(packing: Packing | None, dtype: str) -> Results:
    import mlx.optimizers as optimizers
    from mlx_lm.tuner.lora import LoRALinear
    from mlx_lm.tuner.trainer import default_loss

    model = _tiny_model(packing, dtype)
    model.freeze()
    for layer in model.layers:
        for name in ("q_proj", "v_proj"):
            layer.self_attn[name] = LoRALinear.from_base(layer.self_attn[name], 8, scale=1.0)
    _fill(model, tree_flatten(model.trainable_parameters()))
    model.train()
    lengths = mx.array([[1, 19], [4, 15]])
    (loss, _), gradients = nn.value_and_grad(model, default_loss)(model, _ids(2, 20), lengths)
    results = {f"the gradient of {name}": values for name, values in tree_flatten(gradients)}
    # Adam's first step is the gradient's sign, which rounding could flip. So it takes drawn gradients.
    drawn = tree_map(lambda values: draw(*values.shape), gradients)
    optimizers.Adam(0.1, bias_correction=True).update(model, optimizers.clip_grad_norm(drawn, 1.0)[0])
    updated = {
        f"Adam's step on {name}": values for name, values in tree_flatten(model.trainable_parameters())
    }
    return {"the loss": loss, **results, **updated}
