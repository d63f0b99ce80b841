"""The `structure` and `weights` checks alone, which need no reference."""

import json
import shutil

import mlx.core as mx
import pytest
import xxhash
from safetensors import deserialize

from mlx_assay.convert import convert
from mlx_assay.convert.record import file_sha256, read_record
from mlx_assay.reference.cache import reference_cache
from mlx_assay.verify.api import open_folder, paired
from mlx_assay.verify.checks import structure, weights
from mlx_assay.verify.context import Context
from mlx_assay.verify.harness.probes import ProbeOptions
from mlx_assay.verify.report.schema import VerifySettings
from tests import tiny
from tests.verify.faults import EXPERTS, L1

INDEX, RECORD, WEIGHTS = "model.safetensors.index.json", "conversion.json", "model.safetensors"
DOWN, NORM = f"{L1}.mlp.down_proj", f"{L1}.post_attention_layernorm"


def findings(folder, source=None):
    with paired(open_folder(folder), source, None) as pair, reference_cache() as cache:
        context = Context(pair, cache, ProbeOptions(), VerifySettings())
        found = list(structure.check(context))
        return found + list(weights.check(context)) if context.fits else found


def fault(folder, source=None):
    return next((finding for finding in findings(folder, source) if finding.status == "failed"), None)


def hashes(folder):
    tensors = deserialize((folder / WEIGHTS).read_bytes())
    return {name: xxhash.xxh3_64_hexdigest(bytes(tensor["data"])) for name, tensor in tensors}


def times(module, index, factor):
    def change(folder):
        names = [f"{module}.{part}" for part in ("scales", "biases")]
        for name in names if names[0] in folder.stored else [f"{module}.weight"]:
            folder.stored[name][index] *= factor

    return change


def flip_a_code(folder):
    folder.stored[f"{DOWN}.weight"][0, 31] ^= mx.array(2, mx.uint32)


def retune(folder):
    """Other codes with a little more error, as GPTQ leaves them."""
    for index, name in enumerate(folder.floats):
        if name.replace(".weight", ".scales") in folder.stored and name.endswith(".weight"):
            values = folder[name].astype(mx.float32)
            folder[name] = values + 0.08 * values.std() * mx.random.normal(
                values.shape, key=mx.random.key(index)
            )


def reshard(path, stale=None):
    first = mx.load(str(path / WEIGHTS))
    mx.eval(first)
    (path / WEIGHTS).unlink()
    second = {name: first.pop(name) for name in list(first) if name.startswith(L1)}
    files = {"model-00001-of-00002.safetensors": first, "model-00002-of-00002.safetensors": second}
    tiny.edit_json(path / INDEX, weight_map={name: file for file in files for name in files[file]})
    second |= stale or {}
    for file, tensors in files.items():
        mx.save_safetensors(str(path / file), tensors, {"format": "mlx"})


@pytest.fixture
def copy(shop, tmp_path):
    return shutil.copytree(shop.sound("llama", 4), tmp_path / "copy")


@pytest.mark.parametrize("stream", [False, True])
def test_the_record_has_the_hash_of_each_tensor_however_it_was_written(tmp_path, stream, monkeypatch):
    monkeypatch.setattr("mlx_assay.convert.write.encode.PIECE_ELEMENTS", 4096)
    source = tiny.save_model(tmp_path / "source")
    if stream:
        (source / INDEX).write_text("{}")
        reshard(source)
    folder = convert(source, tmp_path / "out", bits=4, stream=stream).folder
    record = read_record(folder)
    assert (record.method, record.tensors) == ("rtn", hashes(folder))
    assert record.files[WEIGHTS] == file_sha256(folder / WEIGHTS)


def test_other_shards_pass_and_a_stale_copy_in_one_fails(shop, copy, tmp_path):
    stale = shutil.copytree(copy, tmp_path / "stale")
    reshard(copy)
    assert findings(copy) == []
    reshard(stale, {"model.norm.weight": mx.zeros(128, mx.bfloat16)})
    assert (fault(stale).place, fault(stale).kind) == ("model.norm", "duplicate")


def test_a_weight_file_that_mlx_lm_does_not_find_fails(copy):
    (copy / WEIGHTS).rename(copy / "weights.00.safetensors")
    (copy / INDEX).unlink()
    assert "mlx-lm does not find weights.00.safetensors" in fault(copy).cause


def test_a_wrong_index_fails_our_folder_and_is_a_warning_in_another(shop, copy):
    listed = json.loads((copy / INDEX).read_text())["weight_map"]
    del listed[f"{NORM}.weight"]
    tiny.edit_json(copy / INDEX, weight_map=listed)
    assert fault(copy).kind == "index"
    (copy / RECORD).unlink()
    assert [(each.status, each.kind) for each in findings(copy, shop.source("llama"))] == [
        ("warning", "index")
    ]


@pytest.mark.parametrize(("family", "dtype"), [("llama", mx.int16), ("qwen2", mx.bfloat16)])
def test_a_tensor_of_a_wrong_dtype_fails(shop, tmp_path, family, dtype):
    def cast(folder):
        folder.stored[f"{NORM}.weight"] = folder.stored[f"{NORM}.weight"].astype(dtype)

    found = fault(shop.broken(family, None, cast, tmp_path / "out", record=False), shop.source(family))
    assert (found.place, found.kind) == (NORM, "dtype")


def test_one_wrong_code_fails_whatever_the_record_says(shop, tmp_path):
    folder = shop.broken("llama", 4, flip_a_code, tmp_path / "out")
    assert f"{DOWN}.weight does not have the hash" in fault(folder).cause
    tiny.edit_json(folder / RECORD, tensors=hashes(folder))
    assert f"{DOWN}.weight is not plain rounding" in fault(folder).cause
    (folder / RECORD).unlink()
    assert fault(folder, shop.source("llama")).place == DOWN


def test_a_record_of_format_1_holds_a_calibrated_folder_to_its_files(shop, tmp_path):
    folder = shop.broken("llama", 4, retune, tmp_path / "out")
    options = read_record(folder).options | {"method": "calibrated"}
    tiny.edit_json(
        folder / RECORD, format=1, options=options, drop=["method", "transforms", "tensors", "device"]
    )
    assert (fault(folder).place, fault(folder).kind) == (WEIGHTS, "changed")
    tiny.edit_json(folder / RECORD, files={WEIGHTS: file_sha256(folder / WEIGHTS)})
    assert findings(folder) == []


@pytest.mark.parametrize(
    "options", [{"bits": 8}, {"bits": 3}, {"bits": 6}, {"mode": "mxfp4"}, {"dequantize": True}]
)
def test_our_folder_converted_to_another_width_passes(shop, tmp_path, options):
    folder = convert(shop.sound("llama", 4), tmp_path / "out", **options).folder
    assert findings(folder) == []
    (folder / RECORD).unlink()
    assert findings(folder, shop.sound("llama", 4)) == []


ALL = slice(None)
DAMAGE = [
    ("llama", times(DOWN, ALL, 1.2), DOWN, "scaled by 1.2"),
    ("llama", times(DOWN, 5, 1.2), DOWN, "row 5"),
    ("llama", times(DOWN, (9, 2), -1), DOWN, "row 9"),
    ("llama", times(DOWN, slice(124, None), 0), DOWN, "row 124"),
    ("llama", times("model.embed_tokens", 319, 0.05), "model.embed_tokens", "row 319"),
    ("llama", times(NORM, 7, 1.2), NORM, ""),
    ("llama", times("model.norm", ALL, 1.2), "model.norm", "scaled by 1.2"),
    ("granitemoe", times(f"{EXPERTS}.up_proj", 7, 448), f"{EXPERTS}.up_proj", "expert 7 scaled by 4"),
]


@pytest.mark.parametrize(("family", "change", "place", "words"), DAMAGE)
def test_local_damage_in_a_calibrated_folder_fails_with_a_rewritten_record_or_none(
    shop, tmp_path, family, change, place, words
):
    folder = shop.broken(family, 4, lambda folder: (retune(folder), change(folder)), tmp_path / "out")
    tiny.edit_json(folder / RECORD, method="calibrated", tensors=hashes(folder))
    with_record = fault(folder)
    (folder / RECORD).unlink()
    for found in (with_record, fault(folder, shop.source(family))):
        assert (found.place, words in found.cause) == (place, True), found


def spread(count):
    return mx.exp(0.4 * mx.random.normal((count,), key=mx.random.key(count)))


def move(folder, writer, rows, readers, columns):
    """Multiply the writer's last rows, and divide the readers' columns."""
    for name in folder.floats.keys() & {f"{writer}.weight", f"{writer}.bias"}:
        value = folder[name].astype(mx.float32)
        if name.endswith("bias") or value.ndim == 1:
            value[..., -len(rows) :] *= rows
        else:
            value[..., -len(rows) :, :] *= rows[:, None]
        folder[name] = value
    for reader in readers:
        folder[f"{reader}.weight"] = folder[f"{reader}.weight"] / columns


def grouped_values(writer):
    def change(folder, skip):
        heads, shared = (folder.config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
        rows = spread(folder.config["hidden_size"] // heads * shared)
        repeated = mx.repeat(rows.reshape(shared, -1), heads // shared, axis=0).reshape(-1)
        # The mistake repeats each channel, where each head belongs.
        columns = mx.repeat(rows, heads // shared) if skip else repeated
        move(folder, f"{L1}.self_attn.{writer}", rows, [f"{L1}.self_attn.o_proj"], columns)

    return change


def fused_halves(folder, skip):
    move(folder, f"{L1}.mlp.gate_up_proj", spread(256), [DOWN], spread(256).at[3].multiply(2 if skip else 1))


def every_expert(folder, skip):
    columns = mx.broadcast_to(spread(128), (8, 1, 128))
    columns = mx.concatenate([columns[:7], mx.ones((1, 1, 128))]) if skip else columns
    move(folder, NORM, spread(128), [f"{EXPERTS}.gate_proj", f"{EXPERTS}.up_proj"], columns)
    [router] = [name for name in folder.floats if name.startswith(L1) and "router" in name]
    folder[router] = folder[router] / spread(128)


def through_the_activation(folder, skip):
    move(folder, f"{L1}.mlp.{'gate' if skip else 'up'}_proj", spread(256), [DOWN], spread(256))


@pytest.mark.parametrize(
    ("family", "bits", "change"),
    [
        ("qwen2", 4, grouped_values("v_proj")),
        ("phi3", None, grouped_values("qkv_proj")),
        ("phi3", 4, fused_halves),
        ("granitemoe", 4, every_expert),
        ("llama", 4, through_the_activation),
    ],
)
def test_a_rescaling_passes_only_if_every_reader_undoes_it(shop, tmp_path, family, bits, change):
    for skip in (False, True):
        folder = shop.broken(
            family, bits, lambda folder, skip=skip: change(folder, skip), tmp_path / str(skip), record=False
        )
        found = fault(folder, shop.source(family))
        assert found.place.startswith(L1) if skip else found is None, found
