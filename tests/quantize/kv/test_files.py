"""Prompt-cache layouts. The Swift and 0.31 fixtures are spelled out from those layouts, not written by us."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from mlx_assay.errors import InputError
from mlx_assay.quantize.kv.files import read_file
from mlx_assay.quantize.kv.layers import kind, tokens_in_order
from mlx_assay.quantize.kv.prompts import convert_prompt
from tests import chance


def noise(seed, tokens=6, size=64, rows=1):
    return chance.normal((rows, 2, tokens, size), seed).astype(mx.float16)


K, V, STATE = noise(0), noise(1), mx.ones((1, 3, 8))
QK, QV = mx.quantize(K, 32, 4), mx.quantize(V, 32, 4)
SWIFT = {
    "growing": ("KVCache", [K, V], [""]),
    "empty": ("KVCache", [], [""]),
    "older window": ("RotatingKVCache", [K, V], ["0", "6", "256", "20", "6"]),
    "window": ("RotatingKVCache", [K, V], ["2", "6", "256", "20", "6", "requested"]),
    "quantized": ("QuantizedKVCache", [*QK, *QV], ["256", "6", "32", "4"]),
    "chunked": ("ChunkedKVCache", [K, V], ["8", "0"]),
    "unchunked": ("ChunkedKVCache", [K, V], ["None", "0"]),
    "mamba": ("MambaCache", [STATE, K], ["2", "0,1"]),
    "slots": ("ArraysCache", [STATE], ["3", "2", "", "5"]),
    "list": (
        "CacheList",
        [STATE, K, K, V],
        ["2", "MambaCache", "2", "2", "2", "0,1", "KVCache", "2", "1", ""],
    ),
}
PYTHON_031 = {
    "growing": ("KVCache", [K, V], ""),
    "window": ("RotatingKVCache", [K, V], ["2", "6", "20", "6"]),
    "quantized": ("QuantizedKVCache", [QK, QV], ["6", "32", "4"]),
    "chunked": ("ChunkedKVCache", [K, V], ["8", "0"]),
    "arrays": ("ArraysCache", [STATE, K], ""),
    "list": ("CacheList", [[STATE, K], [K, V]], [["ArraysCache", "KVCache"], ["", ""]]),
    "batch": ("BatchKVCache", [K, V, mx.array([6]), mx.array([0])], ""),
    "batch window": ("BatchRotatingKVCache", [K, V, mx.array([9]), mx.array([-3])], ["6", "9", "6", ""]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def save_older(path, layers, user=None, more=None):
    classes, tensors, fields = zip(*layers, strict=True)
    metadata = dict(tree_flatten([fields, user or {}, classes]))
    mx.save_safetensors(path, dict(tree_flatten(tensors)) | (more or {}), metadata)
    return path


def converted(path, *layouts, **options):
    for layout in layouts:
        path = convert_prompt(path, path.with_name(f"x{path.name}"), layout, **options).file
    return path


def assert_same_file(path, other):
    (tensors, metadata), (others, other_metadata) = (mx.load(p, return_metadata=True) for p in (path, other))
    assert metadata == other_metadata and tensors.keys() == others.keys()
    assert all(tensors[n].dtype == others[n].dtype and mx.array_equal(tensors[n], others[n]) for n in tensors)


def fill(cache, *counts, size=64, rows=1):
    for seed, count in enumerate(counts):
        cache.update_and_fetch(noise(seed, count, size, rows), noise(99 + seed, count, size, rows))
    return cache


@pytest.mark.parametrize("name", SWIFT)
def test_a_one_layer_swift_file_comes_back_the_same(name, path):
    assert read_file(save_older(path, [SWIFT[name]])).layout == "swift"
    assert_same_file(path, converted(path, "mlx-lm", "swift"))
    assert len(stock.load_prompt_cache(converted(path, "mlx-lm"))) == 1


@pytest.mark.parametrize("name", PYTHON_031)
def test_a_file_of_031_comes_back_the_same(name, path):
    save_older(path, [PYTHON_031["growing"], PYTHON_031[name]], {"model": "a/b"})
    assert read_file(path).layout == "mlx-lm-0.31"
    between = ["mlx-lm"] if "batch" in name else ["swift", "mlx-lm", "mlx-assay"]
    assert_same_file(path, converted(path, *between, "mlx-lm-0.31"))


def test_swift_fields_arrive_in_mlx_lm(path):
    save_older(path, [SWIFT[name] for name in ("window", "quantized", "list", "slots")], {"note": "kept"})
    caches, user = stock.load_prompt_cache(converted(path, "mlx-lm"), return_metadata=True)
    window, quantized, both, slots = caches
    assert user == {"note": "kept"} and (window.keep, window.max_size, window.offset) == (2, 6, 20)
    assert (quantized.bits, quantized.group_size, fill(quantized, 1).offset) == (4, 32, 7)
    assert mx.array_equal(quantized.values[2][:, :, :6], QV[2])
    assert mx.array_equal(both[0][0], STATE) and mx.array_equal(both[1].values, V)
    assert [slot is None for slot in slots.cache] == [True, True, False] and slots.lengths.tolist() == [5]


def test_swifts_model_state_goes_only_to_swift(path):
    user = {"__mlx_lm_state_version": "1", "__mlx_lm_state_count": "1", "__mlx_lm_state_0_key": "deltas"}
    save_older(
        path, [("__mlx_lm_state_v1__:KVCache", [K, V], [""])], user, {"__mlx_lm_state_tensor_0": STATE}
    )
    assert_same_file(path, converted(path, "swift"))
    with pytest.raises(InputError, match="own state"):
        converted(path, "mlx-lm")


def test_a_mode_without_biases_is_recognized(path):
    parts = [part for side in (K, V) for part in mx.quantize(side, mode="mxfp4")]
    save_older(path, [("QuantizedKVCache", parts, ["256", "6", "32", "4"])])
    assert_same_file(path, converted(path, "swift"))
    with pytest.raises(InputError, match=r"mxfp4 mode. The nearest that it can is 8 bits"):
        converted(path, "mlx-lm")
    [floats] = stock.load_prompt_cache(converted(path, "mlx-lm", bits=16))
    assert mx.array_equal(floats.keys, mx.dequantize(*parts[:2], mode="mxfp4"))


@pytest.mark.parametrize("layout", ["mlx-lm", "mlx-lm-0.31", "swift"])
def test_trimmed_tokens_and_padding_stay_out(layout, path):
    classes = (
        stock.KVCache,
        stock.QuantizedKVCache,
        lambda: stock.RotatingKVCache(50),
        stock.ConcatenateKVCache,
    )
    caches = [fill(make(), 10, 1) for make in classes[:3]] + [fill(stock.ChunkedKVCache(50), 11)]
    stock.trim_prompt_cache(caches, 4)
    stock.save_prompt_cache(str(path), [*caches, fill(classes[3](), 7)])
    assert {array.shape[2] for array in mx.load(converted(path, layout)).values() if array.ndim == 4} == {7}


@pytest.mark.parametrize("counts", [(5,), (12,), (5, 1, 1, 1, 1, 1), (8, 1, 1, 6), (12, 1, 1, 1)])
@pytest.mark.parametrize("batch", [False, True])
def test_a_ring_goes_on_as_it_would_have(counts, batch, path):
    ring = stock.BatchRotatingKVCache(8, [0, 3]) if batch else stock.RotatingKVCache(8, keep=2)
    stock.save_prompt_cache(str(path), [fill(ring, *counts, rows=2)])
    [loaded] = stock.load_prompt_cache(converted(path, "mlx-lm-0.31", "mlx-lm"))
    # mlx-lm's loader leaves this out, for its own files too.
    loaded._lengths = None

    def attended(cache):
        mask, token = cache.make_mask(1), noise(7, 1, rows=2)
        return mx.fast.scaled_dot_product_attention(
            token, *cache.update_and_fetch(token, token), scale=0.01, mask=mask
        )

    for _ in range(3):
        np.testing.assert_allclose(attended(loaded), attended(ring), atol=2e-3)


def test_a_chunked_cache_gets_its_position_from_a_growing_layer(path):
    padded = ("ChunkedKVCache", [noise(0, 9), noise(1, 9)], ["4", "2"])
    [chunked, _] = stock.load_prompt_cache(converted(save_older(path, [padded, SWIFT["growing"]]), "mlx-lm"))
    assert (chunked.offset, chunked.keys.shape[2]) == (6, 4)
    with pytest.raises(InputError, match="wrong position"):
        converted(path, "swift")


@pytest.mark.parametrize(("size", "bits", "group"), [(64, 4, 64), (96, 3, 32), (128, 5, 64), (128, 6, 64)])
def test_quantizing_on_the_way_gives_mlx_lms_own_codes(size, bits, group, path):
    stock.save_prompt_cache(str(path), [floats := fill(stock.KVCache(), 9, size=size)])
    [loaded] = stock.load_prompt_cache(converted(converted(path, "swift", bits=bits), "mlx-lm"))
    assert (loaded.bits, loaded.group_size) == (bits, group)
    assert mx.array_equal(loaded.keys[0], mx.quantize(tokens_in_order(floats)[0], group, bits)[0])
    assert fill(loaded, 1, size=size).offset == 10


@pytest.mark.parametrize(
    ("cache", "size", "reason"),
    [(stock.RotatingKVCache(8), 64, "a quantized sliding window"), (stock.KVCache(), 80, "head size of 80")],
)
def test_what_a_layout_cannot_hold_is_refused_with_the_nearest(cache, size, reason, path):
    stock.save_prompt_cache(str(path), [fill(stock.KVCache(), 9), fill(cache, 9, size=size)])
    with pytest.raises(InputError, match=f"{reason}. The nearest .* 4 bits in 1 of the layers and floats"):
        converted(path, "swift", bits=4)
    assert list(path.parent.iterdir()) == [path]
    assert kind(read_file(converted(path, "swift", bits=4, nearest=True)).caches[0]) == "QuantizedKVCache"
    own = converted(path, "mlx-assay", bits=4)
    assert set(map(kind, read_file(own).caches)) == {"PackedCache"}
    with pytest.raises(InputError, match="groups along tokens"):
        converted(own, "mlx-lm")


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (("KVCache", [K], [""]), "at layer 1"),
        (("KVCache", [K, V[:, :, :3]], [""]), "differ in length"),
        (("KVCache", [K, V * float("inf")], [""]), "NaN or infinity"),
        (("TurboQuantKVCache", [K, V], [""]), "TurboQuantKVCache is unknown"),
        (("RotatingKVCache", [K, V], ["0", "50", "256", "20", "6"]), "tokens are missing"),
        (("RotatingKVCache", [K, V], ["0", "None", "256", "6", "6"]), "at layer 1"),
        (("QuantizedKVCache", [*QK, *QV], ["256", "6", "64", "8"]), "not 8-bit in groups of 64"),
        (("QuantizedKVCache", [*QK, *QV], ["256", "7", "32", "4"]), "tokens are missing"),
        (("CacheList", [K, V], [""]), "left out what its CacheList holds"),
    ],
)
def test_a_damaged_layer_is_named(layer, fault, path):
    with pytest.raises(InputError, match=f"cache.safetensors is damaged.*{fault}"):
        read_file(save_older(path, [SWIFT["growing"], layer]))


def test_nothing_but_a_prompt_cache_is_replaced(path, tmp_path):
    mx.save_safetensors(weights := tmp_path / "model.safetensors", {"weight": K})
    save_older(path, [SWIFT["growing"]])
    for output, message in ((weights, "is not a prompt cache"), (path, "is the file to convert")):
        before = output.read_bytes()
        with pytest.raises(InputError, match=message):
            convert_prompt(path, output, "mlx-lm")
        assert output.read_bytes() == before
