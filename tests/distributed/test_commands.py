"""The commands on two ranks against the same commands on one."""

import json
import pickle
import shutil
import time
from unittest.mock import patch

import pytest

from mlx_assay.convert.split import split
from tests import chance, tiny
from tests.distributed import ring
from tests.models.vision.made import noise

# It passes the 84 tokens that a quantized cache keeps in floats.
LONG = "One token a byte makes this prompt long enough that some of its cache is quantized. " * 2
GENERATE = {
    "greedy": ("phi3", 4, "--prompt", "Passes LongRoPE's limit.", "--raw"),
    "batch": ("phimoe", 4, "--prompt", "Passes LongRoPE's limit.", "--prompt", "Falls short.", "--raw"),
    "beams": ("llama", 0, "--prompt", "Hello", "--beams", 3),
    "sampled": ("llama", 0, "--prompt", "Hello", "--temperature", 1, "--seed", 5),
    "kv": ("llama", 4, "--prompt", LONG, "--kv-bits", 4),
}


def generate(folder, *flags):
    return [str(argument) for argument in ("generate", folder, *flags, "--max-tokens", 10, "--json")]


def replies(stdout):
    return json.loads(stdout)["replies"]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    noise(40, 40).save(folder / "noise.png")
    return folder


@pytest.fixture(scope="module")
def wholes(made, work):
    """Each case's folder and flags."""
    profiled = shutil.copytree(made("llama", 4), work / "profiled")
    profile = {"format": 1, "setting": {"keys": [8, 2, 3, 16], "values": [2, 4, 16, 2]}}
    (profiled / "kv-profile.json").write_text(json.dumps(profile))
    return {name: (made(model, bits), *flags) for name, (model, bits, *flags) in GENERATE.items()} | {
        "profiled": (profiled, "--prompt", LONG),
        "image": (
            made("phi3_v", 4),
            "--prompt",
            "What is it?",
            "--image",
            work / "noise.png",
            "--kv-bits",
            8,
        ),
    }


@pytest.fixture(scope="module")
def alone(wholes, work):
    """Each case's replies in one process, which leaves the groups that it quantized for the ranks."""
    found = {}
    for name, case in wholes.items():
        with patch("mlx.core.quantize", chance.SameCodes()) as codes:
            found[name] = replies(tiny.run(*generate(*case)).stdout)
        (work / f"{name}.codes").write_bytes(pickle.dumps(codes))
    return found


@pytest.fixture(scope="module")
def results(launch, wholes, alone, work):
    cases = {}
    for name, (folder, *flags) in wholes.items():
        split(folder, work / f"{name}-parts", parts=2)
        cases[f"{name} parts"] = {"arguments": generate(work / f"{name}-parts", *flags)}
        cases[f"{name} tensor"] = {
            "arguments": generate(folder, *flags, "--parallel", "tensor"),
            "codes": work / f"{name}.codes",
        }
    llama = wholes["beams"][0]
    cases["prompts"] = [{"arguments": generate(llama, "--prompt", prompt)} for prompt in "ab"]
    return launch(2, cases)


@pytest.mark.parametrize("name", [*GENERATE, "profiled", "image"])
def test_ranks_write_what_one_process_writes(results, alone, name):
    for way in ["parts"] if name == "image" else ["parts", "tensor"]:
        first, second = results[f"{name} {way}"]
        assert (first["status"], second["status"], second["stdout"]) == (0, 0, ""), first["stderr"]
        assert replies(first["stdout"]) == alone[name], way


def test_refusals_end_every_rank(results):
    for case, message in (
        ("prompts", "differ in the option prompts"),
        ("image tensor", "--parallel pipeline"),
    ):
        assert all(rank["status"] == 2 and message in rank["stderr"] for rank in results[case])


def test_the_other_ends_when_a_generating_rank_is_killed(made):
    arguments = [*ring.COMMAND, "generate", made("llama", 0), "--prompt", "Hi", "--max-tokens", 2000]
    with ring.started([arguments] * 2) as (first, second):
        assert all(any("holds" in line for line in rank.stderr) for rank in (first, second))
        time.sleep(0.3)
        second.kill()
        status, _, stderr = ring.ended(first, timeout=30)
    assert (status, "lost another rank" in stderr, "Traceback" in stderr) == (1, True, False)
