"""An MLX GPU that spoils one operation gives the CPU's result, and a notice."""

import json

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.convert import convert
from mlx_assay.devices.confirm import confirmed_on_cpu
from mlx_assay.devices.mlx_checks import model_checks
from mlx_assay.devices.trust import DEVICE_VARIABLE, gpu_allowed, problem_with
from mlx_assay.quantize.kv import Setting
from mlx_assay.quantize.kv.cache import PackedCache
from mlx_assay.quantize.rtn import quantize
from mlx_assay.quantize.width import Width
from mlx_assay.runtimes.messages import Open
from mlx_assay.verify import verify
from tests import chance, tiny
from tests.devices.gpus import FAULTS, error, wrong, zeros


@pytest.fixture(scope="module")
def on_cpu(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("cpu"), bits=4)


def reply(folder, *flags):
    result = tiny.run("generate", folder, "--prompt", "The tide", "--max-tokens", 6, "--json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["replies"][0]["tokens"], result.stderr


@pytest.fixture(scope="module")
def cpu_reply(on_cpu):
    return reply(on_cpu.folder)[0]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("rows", [0, 100], ids=["always", "only in large tensors"])
def test_wrong_rounding_gives_the_cpus_folder(rows, fault, source, on_cpu, metal, tmp_path, capsys):
    metal.spoil("quantize", fault, when=lambda weights, *_, **__: len(weights) > rows)
    assert convert(source, tmp_path / "out", bits=4).files == on_cpu.files
    assert metal.spoiled and capsys.readouterr().err.count("rounding bfloat16 to 4/64 runs on the CPU") == 1


@pytest.mark.parametrize("width", [Width(2, 32), Width(8, 128), Width(4, 32, "mxfp4"), Width(4, 16, "nvfp4")])
def test_sound_rounding_stays_on_the_gpu(width, metal, capsys):
    weights = np.asarray(chance.normal((3, 50, 256))).astype(np.float16)
    weights[0] = 0
    metal.spoil("quantize", lambda scales: scales, when=lambda values, *_, **__: values.ndim == 3)
    quantize(weights, width)
    assert metal.spoiled == 1 and not capsys.readouterr().err


def test_a_quantized_source_is_not_expanded_by_a_wrong_gpu(on_cpu, metal, tmp_path, capsys):
    with mx.stream(mx.cpu):
        expected = convert(on_cpu.folder, tmp_path / "cpu", bits=3).files
    metal.spoil("dequantize", wrong)
    assert convert(on_cpu.folder, tmp_path / "out", bits=3).files == expected
    assert "mx.dequantize" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("operation", "fault"),
    [("quantized_matmul", zeros), ("fast.rope", wrong), ("fast.scaled_dot_product_attention", error)],
)
def test_generate_gives_the_cpus_reply(operation, fault, on_cpu, cpu_reply, metal):
    metal.spoil(operation, fault)
    tokens, notices = reply(on_cpu.folder)
    assert tokens == cpu_reply and "runs on the CPU" in notices and not metal.on_gpu


def test_a_sound_gpu_generates(on_cpu, metal):
    assert "CPU" not in reply(on_cpu.folder)[1] and metal.on_gpu


def test_the_variable_keeps_work_off_the_gpu(on_cpu, cpu_reply, metal, monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, " CPU")
    metal.spoil("quantized_matmul", error)
    assert reply(on_cpu.folder)[0] == cpu_reply and not metal.on_gpu and not metal.spoiled


def test_a_fault_in_one_dtype_is_seen(metal):
    metal.spoil("gather_qmm", zeros, when=lambda x, *_, **__: x.dtype == mx.float16)
    assert "in float16 is off" in problem_with(model_checks([(32, 3, "affine")], "float16")[0])


def attention():
    cache = PackedCache(Setting((8,), (8,), rotate_keys=True))
    cache.append(chance.normal((1, 2, 100, 32)), chance.normal((1, 2, 100, 32), 1))
    token = chance.normal((1, 2, 1, 32), 2)
    return np.array(cache.attend(token, token, token, scale=0.2)), [store.way for store in cache.stores]


@pytest.mark.parametrize(
    ("operation", "fault", "ways"),
    [
        ("quantized_matmul", None, ["metal", "metal"]),
        *(("quantized_matmul", fault, ["cuda", "cuda"]) for fault in FAULTS),
        ("quantize", wrong, ["cpu", "cpu"]),
        ("dequantize", zeros, ["cpu", "cpu"]),
        ("hadamard_transform", wrong, ["cpu", "metal"]),
    ],
)
def test_a_quantized_cache_takes_the_next_way(operation, fault, ways, metal, capsys):
    with mx.stream(mx.cpu):
        expected, _ = attention()
    # A product goes wrong only over one group of tokens, for which an H100 has a kernel of its own.
    metal.spoil(
        operation, fault, when=lambda x, *_, **options: "transpose" not in options or x.shape[-1] == 64
    )
    found, taken = attention()
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert taken == ways and ("KV cache" in capsys.readouterr().err) == bool(fault)


def test_training_leaves_a_gpu_whose_gradients_are_wrong(on_cpu, metal, tmp_path):
    def train(name):
        flags = ("--data", tmp_path / "data.jsonl", "--steps", 2, "-o", tmp_path / name)
        result = tiny.run("adapter", "train", on_cpu.folder, *flags)
        return (tmp_path / name / "adapters.safetensors").read_bytes(), result.stderr

    (tmp_path / "data.jsonl").write_text("".join(f'{{"text": "{n} and {n}"}}\n' for n in range(12)))
    with mx.stream(mx.cpu):
        expected, _ = train("cpu")
    # Right forwards, and zero backwards.
    metal.spoil("quantized_matmul", mx.stop_gradient)
    adapter, notices = train("out")
    assert adapter == expected and "training on 4/64 layers in bfloat16 runs on the CPU" in notices


def test_verify_does_not_blame_a_folder_for_a_fault_that_the_self_check_misses(
    on_cpu, metal, monkeypatch, tmp_path, capsys
):
    def open_on_cpu(folder, device, *rest):
        asked.append(device)
        return Open(folder, "cpu", *rest)

    asked = []
    monkeypatch.setattr("mlx_assay.verify.harness.stock.Open", open_on_cpu)
    metal.spoil("fast.rope", wrong, when=lambda x, *_, **__: x.shape[-1] == 32)
    assert verify(on_cpu.folder, output=tmp_path).passed
    assert metal.spoiled and "the CPU does not confirm" in capsys.readouterr().err
    assert asked[-1] == "cpu" and metal.on_gpu


def test_a_confirmation_is_on_the_cpu_and_gives_the_gpu_back(metal):
    seen = []

    def work():
        seen.append((mx.default_device() == mx.cpu, gpu_allowed()))
        return len(seen)

    assert confirmed_on_cpu(work, lambda attempt: attempt == 1) == 2
    assert seen == [(False, True), (True, False)] and metal.on_gpu and gpu_allowed()
