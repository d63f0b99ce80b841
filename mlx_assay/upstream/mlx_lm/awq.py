"""mlx-lm's reading of AWQ's layout, for one weight. Its public way to it loads a whole model."""

import mlx.core as mx


def dequantize_awq(codes: mx.array, zeros: mx.array, scales: mx.array) -> mx.array:
    """`[outputs, inputs]` in float32, from `qweight`, `qzeros` and `scales`."""
    from mlx_lm.utils import _transform_awq_weights

    stored = {"m.qweight": codes, "m.qzeros": zeros, "m.scales": scales.astype(mx.float32)}
    parts, _ = _transform_awq_weights(stored, {"bits": 4})
    # MLX has few group sizes, so it only unpacks the codes.
    words, groups = parts["m.weight"], len(scales)
    one = mx.ones((words.size // 4, 1))
    values = mx.dequantize(words.reshape(-1, 4), one, 0 * one, group_size=32, bits=4)
    values = values.reshape(len(words), groups, -1) * parts["m.scales"][..., None]
    return (values + parts["m.biases"][..., None]).reshape(len(words), -1)
