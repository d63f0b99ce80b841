"""A repaired folder is PyTorch's function in stock mlx-lm, and works wherever any other folder does."""

import json
from functools import cache

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers

from mlx_assay.adapters.convert import convert_adapter
from mlx_assay.adapters.mlx_layout import apply_adapter
from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.convert.record import read_record
from mlx_assay.convert.split import split
from mlx_assay.models import load_model
from mlx_assay.quantize.kv import make_cache
from mlx_assay.reference.model import open_reference
from mlx_assay.upstream.source_text import imposed_tokenizer_class
from mlx_assay.verify import verify
from tests import tiny
from tests.adapters import made
from tests.models.every_family import as_transformers_4, save_family

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 16}
CASES = {
    "qwen2": (WINDOW, "llama"),
    "qwen3": (WINDOW, "laguna"),
    "dots1": ({"norm_topk_prob": True, "routed_scaling_factor": 2.5}, "laguna"),
    "glm": ({}, "llama"),
    "ernie4_5_moe": ({}, "bailing_moe"),
    "qwen3_moe": ({"rope_parameters": YARN}, "mellum"),
    "mixtral": ({"rope_parameters": YARN | {"attention_factor": 1.4}}, "bailing_moe"),
    "helium": ({"rope_parameters": YARN}, "llama"),
    "ernie4_5": ({"rope_parameters": YARN}, "llama"),
}
# One fuses and reorders rows, and the other separates them and adds a bias.
MOVED = ("ernie4_5_moe", "glm")
IDS = mx.array(tiny.IDS)


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    @cache
    def make(model_type):
        root = tmp_path_factory.mktemp(model_type)
        save_family(root / "source", model_type, **CASES[model_type][0])
        return (
            root / "source",
            convert(root / "source", root / "mlx").folder,
            tiny.torch_logits(root / "source"),
        )

    return make


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_close(found, expected):
    assert np.abs(np.array(found) - expected).max() < 1e-4


def stepped(model, cache):
    return mx.concatenate([model(IDS[:, a:b], cache=cache) for a, b in ((0, 30), (30, 47), (47, 48))], 1)


@pytest.mark.parametrize("model_type", CASES)
def test_stock_mlx_lm_and_our_runtime_compute_the_sources_function(repaired, model_type):
    source, folder, expected = repaired(model_type)
    assert config_of(folder)["model_type"] == CASES[model_type][1]
    assert read_record(folder).transforms[0]["id"] == f"as-{CASES[model_type][1]}"
    model, tokenizer = mlx_lm.load(str(folder))
    assert_close(stepped(model, mlx_lm.models.cache.make_prompt_cache(model)), expected)
    assert type(tokenizer._tokenizer) is type(transformers.AutoTokenizer.from_pretrained(source))
    ours = load_model(folder)
    assert_close(stepped(ours, make_cache(ours, None, None)), expected)
    assert_close(load_model(source)(IDS), expected)


@pytest.mark.parametrize("model_type", CASES)
def test_a_repaired_folder_is_a_source_for_pytorch_and_for_convert(repaired, model_type, tmp_path):
    _, folder, expected = repaired(model_type)
    reference = open_reference(open_checkpoint(folder))
    assert_close(reference.run([lambda: reference.model(torch.tensor(tiny.IDS)).logits])[0].numpy(), expected)
    assert config_of(convert(folder, tmp_path / "again").folder) == config_of(folder)
    assert_close(tiny.stock_logits(tmp_path / "again"), expected)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "qwen3_moe", "mixtral"])
def test_a_repaired_folder_splits(repaired, model_type, tmp_path):
    _, folder, expected = repaired(model_type)
    first, second = (load_model(part.folder) for part in split(folder, tmp_path / "parts", parts=2))
    assert_close(second(first(IDS)), expected)


@pytest.mark.parametrize("model_type", ["qwen2", "glm"])
def test_an_older_config_is_repaired_alike(model_type, tmp_path):
    save_family(tmp_path / "source", model_type, **CASES[model_type][0])
    older = as_transformers_4(config_of(tmp_path / "source"))
    left_out = {key: older[key] for key in older.keys() - {"layer_types", "partial_rotary_factor"}}
    (tmp_path / "source/config.json").write_text(json.dumps(left_out))
    folder = convert(tmp_path / "source", tmp_path / "mlx").folder
    assert_close(tiny.stock_logits(folder), tiny.torch_logits(tmp_path / "source"))


@pytest.mark.parametrize(
    ("settings", "options"), [({}, {}), (WINDOW | {"max_window_layers": 2}, {}), (WINDOW, {"context": 16})]
)
def test_a_config_that_needs_no_repair_gets_none(settings, options, tmp_path):
    source = tiny.save_model(tmp_path / "source", "qwen2", **{"max_window_layers": 1} | settings)
    result = convert(source, tmp_path / "mlx", **options)
    assert (config_of(result.folder)["model_type"], result.notes) == ("qwen2", ())


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("extra", [{"attention_factor": 1.4}, {"mscale": 0.5}])
def test_yarns_gain_is_written_as_mlx_lm_derives_it(model_type, extra, tmp_path):
    source = tiny.save_model(tmp_path / "source", model_type, rope_parameters=YARN | extra)
    folder, expected = convert(source, tmp_path / "mlx").folder, tiny.torch_logits(source)
    assert_close(tiny.stock_logits(folder), expected)
    assert_close(load_model(folder)(IDS), expected)


@pytest.mark.parametrize("declared", [None, "GPT2TokenizerFast"])
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "ernie4_5_moe"])
def test_the_tokenizer_keeps_its_class(repaired, model_type, declared, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for file in repaired(model_type)[0].iterdir():
        (source / file.name).write_bytes(file.read_bytes())
    tiny.edit_json(source / "tokenizer_config.json", tokenizer_class=declared)
    folder = convert(source, tmp_path / "mlx").folder
    before, after = map(transformers.AutoTokenizer.from_pretrained, (source, folder))
    assert type(after) is type(before)
    assert imposed_tokenizer_class("no_such_family", declared) is None


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma3_text", "mellum"])
def test_rope_settings_for_each_kind_of_layer_open_with_the_tokenizer(model_type, tmp_path):
    scaled = {"gemma3_text": {"rope_type": "linear", "factor": 8.0}, "mellum": YARN}.get(model_type)
    rope = {"full_attention": scaled, "sliding_attention": {"rope_type": "default"}}
    settings = {"rope_parameters": rope} if scaled else {}
    save_family(tmp_path / "source", model_type, hidden_size=64, **settings)
    model, _ = mlx_lm.load(str(convert(tmp_path / "source", tmp_path / "mlx").folder))
    assert np.abs(np.array(model(IDS)) - tiny.torch_logits(tmp_path / "source")).max() < 2e-4


def test_a_text_half_with_yarn_opens_with_the_tokenizer(tmp_path):
    model = save_family(tmp_path / "source", "qwen3_5_text", rope_parameters=YARN)
    folder = convert(convert(tmp_path / "source", tmp_path / "mlx").folder, tmp_path / "again").folder
    expected = model(torch.tensor(tiny.IDS), use_cache=False).logits.detach().numpy()
    assert np.abs(np.array(mlx_lm.load(str(folder))[0](IDS)) - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("ernie4_5_moe", {"target_modules": ["k_proj", "v_proj", "o_proj"], "rank_pattern": {"k_proj": 6}}),
        ("ernie4_5_moe", {"target_modules": ["q_proj", "k_proj", "v_proj"], "use_dora": True}),
        ("glm", {"target_modules": ["gate_up_proj", "o_proj"], "use_dora": True}),
    ],
)
def test_a_peft_adapter_fits_a_repaired_folder(repaired, model_type, settings, tmp_path):
    source, folder, _ = repaired(model_type)
    expected = made.save_peft(tmp_path / "peft", source, **settings)
    apply_adapter(model := load_model(folder), tmp_path / "peft")
    assert_close(model(IDS), expected)
    for name, base in (("source", source), ("folder", folder)):
        assert_close(
            tiny.stock_logits(convert(base, tmp_path / name, adapter=tmp_path / "peft").folder), expected
        )
        convert_adapter(tmp_path / "peft", tmp_path / f"for {name}", str(base), None)
        assert_close(made.mlx_lm_logits(tmp_path / f"for {name}", folder), expected)


@pytest.mark.parametrize("model_type", MOVED)
def test_an_adapter_trained_on_a_repaired_folder_goes_back_to_the_source(repaired, model_type, tmp_path):
    source, folder, untrained = repaired(model_type)
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": f"{n} and {n}"}) for n in range(12)))
    target = {"glm": "up_proj", "ernie4_5_moe": "query_key_value"}[model_type]
    flags = ("--data", tmp_path / "data.jsonl", "--steps", 2, "--learning-rate", 0.01, "--target", target)
    assert tiny.run("adapter", "train", folder, *flags, "-o", tmp_path / "mlx").exit_code == 0
    expected = made.mlx_lm_logits(tmp_path / "mlx", folder)
    assert np.abs(expected - untrained).max() > 0.01
    convert_adapter(tmp_path / "mlx", tmp_path / "peft", None, None)
    assert_close(made.peft_logits(tmp_path / "peft", source), expected)
    assert_close(
        tiny.stock_logits(convert(source, tmp_path / "a", adapter=tmp_path / "mlx").folder), expected
    )
    result = tiny.run("adapter", "merge", folder, tmp_path / "mlx", "-o", tmp_path / "b", "--json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["peft_error"] < 1e-4
    flags = ("--adapter", tmp_path / "peft", "--prompt", "1 and", "--max-tokens", 2)
    assert tiny.run("generate", folder, *flags).exit_code == 0


def test_calibration_reaches_a_fused_weight(repaired, tmp_path, capsys):
    source, _, expected = repaired("ernie4_5_moe")
    (text := tmp_path / "text.txt").write_text(" ".join(f"{n * 7919 % 1000} cups" for n in range(150)))
    rules = ["*=float", "query_key_value=3/32"]
    plain = convert(source, tmp_path / "plain", rules=rules).folder
    tuned = convert(source, tmp_path / "tuned", rules=rules, method="calibrated", calibration=text).folder
    assert "does not reach" not in capsys.readouterr().err
    errors = [np.median(np.abs(tiny.stock_logits(folder) - expected)) for folder in (plain, tuned)]
    assert errors[1] != errors[0]
    assert errors[1] < 1.5 * errors[0]


def test_verify_judges_a_folder_by_the_repairs_that_it_has(repaired, tmp_path):
    source, _, _ = repaired("glm")
    folder = convert(source, tmp_path / "ours", bits=8, group_size=32).folder
    (folder / "conversion.json").unlink()
    assert verify(folder, source=source).passed
    mlx_lm.convert(str(source), str(tmp_path / "theirs"))
    tiny.edit_json(tmp_path / "theirs/config.json", rope_theta=500.0)
    report = verify(tmp_path / "theirs", source=source)
    assert not report.passed
    assert "partial_rotary_factor" in report.verdict
