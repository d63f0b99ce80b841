"""`verify` on two ranks, and on parts."""

import json
import shutil

import pytest

from mlx_assay.convert.split import split
from mlx_assay.tasks import probes
from mlx_assay.verify import ranks
from tests import tiny


def verify(folder, *flags):
    return {"arguments": [str(argument) for argument in ("verify", folder, "--json", *flags)]}


def spoil(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 0x40
    file.write_bytes(content)


@pytest.fixture(scope="module")
def work(made, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    (folder / "text.txt").write_text(
        "One token a byte makes this long enough to fill a quantized cache. " * 3
    )
    split(made("llama", 4), folder / "parts", parts=2)
    split(made("phi3_v", 4), folder / "vision", parts=2)
    # Where the ranks' samples do not look, and in a row that the probe does not use.
    spoil(shutil.copytree(made("llama", 4), folder / "spoiled") / "model.safetensors", -3)
    return folder


@pytest.fixture(scope="module")
def flags(work):
    return "--text", work / "text.txt", "--max-kl", 5


@pytest.fixture(scope="module")
def results(made, launch, work, flags):
    llama = made("llama", 4)
    cases = {
        "parts": verify(work / "parts", *flags, "--kv-bits", 4),
        "tensor": verify(llama, *flags, "--kv-bits", 4, "--parallel", "tensor", "-o", work / "tensor"),
        "vision": verify(work / "vision", *flags),
        "spoiled": [verify(folder, *flags, "-o", work / "report") for folder in (llama, work / "spoiled")],
    }
    return launch(2, cases)


def ranks_check(rank):
    return next(check for check in json.loads(rank["stdout"])["checks"] if check["name"] == "ranks")


@pytest.mark.parametrize("case", ["parts", "tensor", "vision"])
def test_ranks_pass_and_only_the_first_prints(results, case):
    first, second = results[case]
    # The ranks are right on Phi-3-Vision, but mlx-vlm is not, and so its folder fails.
    status = int(case == "vision")
    assert (first["status"], second["status"], second["stdout"]) == (status, status, ""), first
    assert ranks_check(first)["status"] == "passed"


def test_ranks_measure_the_losses_that_one_process_does(results, made, work, flags):
    alone = tiny.run(*verify(made("llama", 4), *flags, "--kv-bits", 4, "-o", work / "alone")["arguments"])
    expected = json.loads(alone.stdout)
    for case in ("parts", "tensor"):
        report = json.loads((work / case / "parity.json").read_text())
        assert report["quantization"]["kl"] == pytest.approx(expected["quantization"]["kl"])
        assert report["kv"] == pytest.approx(expected["kv"], rel=0.02)


def test_a_damaged_copy_fails_on_every_rank(results):
    assert [rank["status"] for rank in results["spoiled"]] == [1, 1]
    assert "Rank 1's model.safetensors differs" in json.loads(results["spoiled"][0]["stdout"])["verdict"]


def test_ranks_that_depart_from_one_process_fail():
    logits = tiny.IDS.astype("float32")
    together = ranks._Together([{"logits": logits + 1}], [{}, {}], None)
    check = ranks._compared([probes.Probe.of("short", [1])], together, [{"logits": logits}], "tensor")
    assert (check.status, check.cause[-5:]) == ("failed", "by 1.")


def test_one_process_verifies_parts(work, flags, tmp_path):
    parts = shutil.copytree(work / "parts", tmp_path / "parts")
    last = parts / "part-2-of-2"
    report = json.loads(tiny.run(*verify(parts, *flags)["arguments"]).stdout)
    assert report["passed"]
    assert "part-2-of-2/model.safetensors" in report["files"]

    assert "is one part" in tiny.run("verify", last).stderr
    tiny.edit_json(last / "config.json", rope_theta=5.0)
    assert "differ in config.json" in tiny.run("verify", parts).stderr
    shutil.rmtree(last)
    assert "holds 1 parts, and the model has 2" in tiny.run("verify", parts).stderr
