"""`kv save`, `kv convert` and `kv profile`, with `generate` and stock mlx-lm at the other end."""

import inspect
import json
import shutil
from itertools import pairwise

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as stock

from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.quantize.kv import Setting, make_cache, setting_for
from mlx_assay.quantize.kv.profile.api import read_profile
from mlx_assay.quantize.kv.profile.loss import FloatRun, kv_loss, rounded_as_stock
from mlx_assay.quantize.kv.profile.search import Sizes
from tests.tiny import run, save_model, torch_logits

OPENING, REST = (
    "The lighthouse keeper wrote a list of all the ships that passed. " * 2 + "Then",
    " he asked why.",
)
IDS = np.random.default_rng(0).integers(6, 262, 200).tolist()
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [6.0] * 16}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), head_dim=64)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "prompt.safetensors"


def succeeds(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*arguments):
    result = run(*arguments)
    assert result.exit_code == 2, result.output
    return result.output


def reply(folder, prompt, *flags):
    return succeeds("generate", folder, "--prompt", prompt, "--max-tokens", 6, *flags)["replies"][0]["tokens"]


@pytest.mark.parametrize(
    ("layout", "flags"),
    [("mlx-lm", ()), ("mlx-lm-0.31", ("--raw",)), ("swift", ()), ("mlx-assay", ("--beams", 3))],
)
def test_resuming_equals_reading_the_whole_prompt(llama, file, layout, flags):
    raw = flags if "--raw" in flags else ()
    succeeds("kv", "save", llama, "--prompt", OPENING, "-o", file, "--layout", layout, *raw)
    for rest in (REST, ""):
        assert reply(llama, rest, "--prompt-cache", file, *flags) == reply(llama, OPENING + rest, *flags)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("phi3", {"original_max_position_embeddings": 154, "rope_scaling": LONGROPE}),
        ("phi3", {"sliding_window": 100, "hidden_size": 192, "num_attention_heads": 2}),
        (
            "gemma3_text",
            {"sliding_window": 100, "head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    ],
)
def test_other_kinds_of_cache_resume(model_type, config, file, tmp_path):
    folder = tmp_path / "mlx"
    source = save_model(tmp_path / "source", model_type, **config)
    succeeds(
        "convert", source, "-o", folder, "--no-verify", *["--context", "max"] * ("rope_scaling" in config)
    )
    expected = reply(folder, OPENING + REST)
    save = ("kv", "save", folder, "--prompt", OPENING, "-o", file, "--layout")
    succeeds(*save, "swift")
    assert reply(folder, REST, "--prompt-cache", file) == expected

    # Rounding may tip a near tie, so each token is judged after the ones that this reply chose.
    succeeds(*save, "mlx-assay", "--kv-bits", 8)
    chat = [{"role": "user", "content": OPENING + REST}]
    ids = load_tokenizer(folder).apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    resumed = reply(folder, REST, "--prompt-cache", file)
    # LongRoPE's factors follow the whole length, so only there does each token need a call of its own.
    ends = range(1, len(resumed) + 1) if "rope_scaling" in config else [len(resumed)]
    for start, end in pairwise([0, *ends]):
        logits = torch_logits(source, [ids + resumed[: end - 1]])[0, start - end :]
        chosen = logits[np.arange(len(logits)), resumed[start:end]]
        assert (logits.max(-1) - chosen < 0.03 * logits.std(-1)).all()


@pytest.mark.parametrize("bits", [None, 4])
def test_files_go_both_ways_with_stock_mlx_lm(llama, file, bits, tmp_path, same_codes):
    model, tokenizer = mlx_lm.load(str(llama))

    def stock_reply(cache):
        steps = generate_step(mx.array(tokenizer.encode(REST)), model, prompt_cache=cache, max_tokens=6)
        return [token for token, _ in steps]

    theirs = stock.make_prompt_cache(model)
    model(mx.array([tokenizer.encode(OPENING)]), cache=theirs)
    theirs = [layer.to_quantized(64, bits) if bits else layer for layer in theirs]
    stock.save_prompt_cache(str(their_file := tmp_path / "theirs.safetensors"), theirs, {"model": str(llama)})
    expected = stock_reply(theirs)
    assert reply(llama, REST, "--raw", "--prompt-cache", their_file) == expected
    succeeds("kv", "save", llama, "--prompt", OPENING, "--raw", "-o", file, "--kv-bits", bits or 16)
    assert stock_reply(stock.load_prompt_cache(file)) == expected


def test_a_float_file_is_quantized_as_it_is_loaded(llama, file):
    succeeds("kv", "save", llama, "--prompt", OPENING * 3, "-o", file)
    command = ("generate", llama, "--prompt", REST, "--prompt-cache", file, "--max-tokens", 1)
    assert succeeds(*command, "--kv-bits", 4)["cache_bytes"] < succeeds(*command)["cache_bytes"] / 3


def test_beams_go_on_from_a_quantized_file_as_they_do_without_pages(llama, file, same_codes):
    flags = ("--kv-bits", 2, "--beams", 3)
    succeeds("kv", "save", llama, "--prompt", OPENING, "-o", file, "--layout", "mlx-assay", *flags[:2])
    paged = reply(llama, REST, "--prompt-cache", file, *flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlx_assay.generate.replies.into_pages", lambda _, caches: caches)
        assert reply(llama, REST, "--prompt-cache", file, *flags) == paged


def test_another_models_cache_is_refused_by_name(llama, file, tmp_path):
    tuned, copied = (
        save_model(tmp_path / "tuned", head_dim=64, seed=1),
        shutil.copytree(llama, tmp_path / "copy"),
    )
    succeeds("kv", "save", llama, "--prompt", OPENING, "-o", file)
    resume = ("--prompt", REST, "--prompt-cache", file)
    # The file holds the folder's path from the working folder, which may be anywhere.
    assert f"{llama.name}, and not with those now in {tuned}" in refusal("generate", tuned, *resume)
    assert reply(copied, *resume[1:]) == reply(llama, *resume[1:])

    caches = stock.load_prompt_cache(file)
    mx.eval([cache.state for cache in caches])
    stock.save_prompt_cache(str(file), caches, {"model": "someone/another"})
    assert "someone/another" in refusal("generate", llama, *resume)
    succeeds(
        "kv",
        "convert",
        file,
        "-o",
        named := tmp_path / "n.safetensors",
        "--layout",
        "swift",
        "--model",
        llama,
    )
    assert reply(llama, REST, "--prompt-cache", named) == reply(llama, OPENING + REST)

    stock.save_prompt_cache(str(file), caches[:1])
    assert "it has 1 layers" in refusal("generate", llama, *resume)
    stock.save_prompt_cache(str(file), caches)
    narrow = save_model(tmp_path / "narrow")
    assert "layer 0 has 2 heads of size 64, where" in refusal("generate", narrow, *resume)


def test_a_damaged_file_is_refused_by_name(llama, file):
    succeeds("kv", "save", llama, "--prompt", OPENING, "-o", file)
    whole = file.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in (whole[:-5], b"", b"text", flipped):
        file.write_bytes(content)
        assert f"{file} is damaged" in refusal("generate", llama, "--prompt", REST, "--prompt-cache", file)


def test_the_measure_equals_generating_token_by_token(llama, same_codes):
    model, setting = load_model(llama), Setting((3,), (3,))
    cache, floats = make_cache(model, setting), mx.softmax(model(mx.array([IDS]))[0], -1)
    # Nothing is quantized among the first 80.
    calls = [IDS[:80], *([token] for token in IDS[80:])]
    stepped = mx.softmax(mx.concatenate([model(mx.array([ids]), cache=cache)[0] for ids in calls]), -1)
    expected = (floats * mx.log(floats / stepped)).sum(-1)
    assert expected[84:].min() > 1e-4
    np.testing.assert_allclose(
        FloatRun(model, [IDS]).compare(make_cache(model, setting))[0][0], expected, atol=1e-4
    )
    run = FloatRun(model, [IDS[::-1], IDS], for_profile=True)
    np.testing.assert_allclose(run.compare(make_cache(model, setting))[0][1], expected[84:], rtol=0.02)
    loss = kv_loss(llama, [IDS], 3)
    assert loss.kl == pytest.approx(expected.mean().item(), rel=0.01) and loss.bytes < loss.float_bytes / 2


def test_the_stand_in_for_mlx_lms_cache_has_its_loss(llama, same_codes):
    model = load_model(llama)
    floats = FloatRun(model, [IDS[:100]])
    real = floats.compare([stock.QuantizedKVCache(64, 4) for _ in model.layers])[0].mean()
    assert floats.compare(rounded_as_stock(make_cache(model), 4, 64, "float32"))[0].mean() == pytest.approx(
        real, rel=1e-3
    )


@pytest.mark.parametrize("window", [None, 150])
def test_the_predicted_bytes_are_the_most_that_a_cache_takes(window, tmp_path):
    model = load_model(save_model(tmp_path, "mistral", sliding_window=window))
    setting, taken = Setting((3, 16), (5, 2), dtype="bfloat16"), []
    cache = make_cache(model, setting)
    model(mx.array([IDS[:200]]), cache=cache)
    for _ in range(75):
        for layer in cache:
            layer.append(*[mx.zeros((1, 2, 1, 32))] * 2)
        taken.append(sum(layer.nbytes for layer in cache))
    predicted = Sizes.of(model, "bfloat16", 275).total(setting)
    assert (0.9 if window else 1) * predicted <= max(taken) <= predicted


def test_a_profile_holds_on_other_text_and_generate_uses_it(tmp_path):
    folder = save_model(tmp_path, **NARROW, head_dim=64)
    result = succeeds("kv", "profile", folder, "--tokens", 512, "--max-kl", 0.002)
    assert 0.0002 < result["kl"] == max(text["kl"] for text in result["texts"]) < result["kl_bound"] <= 0.002
    assert (
        f"confirmed KL is {result['kl']:.5f}, on the worst of 4 texts of 512"
        in read_profile(folder).summary()[0]
    )
    losses = [width["kl"] for width in result["widths"]]
    assert losses == sorted(losses, reverse=True) and len(result["layers"]) == 2
    assert (folder / "kv-profile.png").read_bytes().startswith(b"\x89PNG")
    model, setting = load_model(folder), setting_for(folder)
    assert setting == Setting.parse(result["setting"])
    unseen = FloatRun(model, [load_tokenizer(folder).encode(inspect.getsource(json))[:768]])
    for cache in (
        make_cache(model, setting),
        rounded_as_stock(make_cache(model), result["stock_bits"], 64, "float32"),
    ):
        assert unseen.compare(cache)[0][0, 384:].mean() < 1.25 * 0.002
    command = ("generate", folder, "--prompt", OPENING * 4, "--max-tokens", 1)
    assert succeeds(*command)["cache_bytes"] < succeeds(*command, "--kv-bits", 16)["cache_bytes"] / 2


def test_a_profile_fits_a_size_and_says_when_mlx_lm_cannot_quantize(tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_assay.quantize.kv.profile.api.plot", lambda _, path: path.touch())
    folder = save_model(tmp_path, **NARROW, head_dim=80, max_position_embeddings=128)
    result = run("kv", "profile", folder, "--max-size", "0.5 mb")
    assert result.exit_code == 0 and "Stock mlx-lm cannot quantize" in result.stdout
    assert 450_000 < read_profile(folder).bytes <= 500_000 and read_profile(folder).tokens == 128


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--max-size", "1kB"), "the smallest cache for that context"),
        (("--max-size", "much"), "is not a size"),
        (("--max-kl", "nan"), "--max-kl cannot be"),
        (("--max-kl", 1, "--kv-bits", 4), "only one of them"),
        (("--kv-bits", 7), "Choose 2, 3, 4, 5, 6 or 8"),
        (("--tokens", 256), "The shortest that works is --tokens 512"),
        (("--text", "missing.txt"), "Cannot read"),
    ],
)
def test_a_bad_budget_is_refused(llama, flags, message):
    assert message in refusal("kv", "profile", llama, *flags) and read_profile(llama) is None


def test_a_setting_can_be_written_by_a_user(llama, tmp_path):
    path = shutil.copytree(llama, tmp_path / "copy") / "kv-profile.json"
    path.write_text('\ufeff{"setting": {"keys": 8, "values": [4, 2], "start": 500}}')
    assert setting_for(path.parent) == Setting((8, 8), (4, 2), start=500, dtype="float32")
    for setting, message in (
        ({"keys": 7, "values": 4}, "7 bits"),
        ({"key": 4}, "only fields"),
        (3, "needs keys"),
    ):
        path.write_text(json.dumps({"setting": setting}))
        with pytest.raises(InputError, match=rf"kv-profile.json: .*{message}"):
            setting_for(path.parent)
