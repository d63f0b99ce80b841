"""Checkpoints as training tools leave them: wrapped names, spare tensors, stale configs, other kinds."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from mlx_assay.convert import convert
from mlx_assay.convert.options import Options
from mlx_assay.convert.sources import float_source
from mlx_assay.errors import UntrustedCode
from mlx_assay.reference.model import open_reference
from mlx_assay.verify import verify
from tests import tiny
from tests.inputs.checks import assert_refused, assert_right, config_of, converted, edited_tensors
from tests.models.every_family import save_family
from tests.models.vision import others

FAMILIES = {"llama": {}, "qwen3": {"tie_word_embeddings": True}, "gpt2": {}, "mixtral": {}, "lfm2": {}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function from a family to its folder and transformers' logits."""
    root, made = tmp_path_factory.mktemp("trained"), {}

    @torch.no_grad()
    def save(family):
        if family not in made:
            if family in FAMILIES:
                model = save_family(root / family, family, **FAMILIES[family])
            else:
                model = transformers.AutoModelForImageTextToText.from_pretrained(
                    others.save(root / family, family)
                )
            made[family] = root / family, model(torch.tensor(tiny.IDS), use_cache=False).logits.numpy()
        return made[family]

    return save


@pytest.fixture
def copy(saved, tmp_path):
    return lambda family: (shutil.copytree(saved(family)[0], tmp_path / "source"), saved(family)[1])


def rename(source, new_name):
    with edited_tensors(source) as tensors:
        renamed = {new_name(name): tensor for name, tensor in tensors.items() if new_name(name)}
        tensors.clear()
        tensors |= renamed


def assert_reference_is(source, expected, **options):
    reference = open_reference(float_source(source, None, Options(**options)))
    [found] = reference.run([lambda: reference.model(torch.tensor(tiny.IDS), use_cache=False).logits])
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def assert_both_right(source, expected, atol=1e-4):
    """The folder in stock mlx-lm, and the reference that `verify` would hold it to."""
    assert_reference_is(source, expected)
    notes = converted(source, source.with_name("out"))
    np.testing.assert_allclose(tiny.stock_logits(source.with_name("out")), expected, atol=atol, rtol=0)
    return notes


WRAPPED = {
    "compiled under DDP": lambda name: f"module._orig_mod.{name}",
    "FSDP with checkpointing": lambda name: (
        "_fsdp_wrapped_module." + name.replace(".1.", ".1._checkpoint_wrapped_module.")
    ),
    "PEFT, merged": lambda name: "base_model.model." + name.replace("_proj.", "_proj.base_layer."),
    "doubled": lambda name: f"model.{name}",
    "an attribute of a trainer": lambda name: f"policy.net.{name}",
    "DDP around a part": lambda name: name.replace(".1.mlp", ".1.module.mlp"),
    "no base prefix": lambda name: name.removeprefix("model."),
    "from under a tower": lambda name: name.replace("model.", "model.language_model."),
}


@pytest.mark.parametrize(
    ("family", "form"),
    [
        *((family, form) for family in ("llama", "qwen3") for form in WRAPPED),
        *((family, form) for family in ("gpt2", "mixtral") for form in ("compiled under DDP", "doubled")),
    ],
)
def test_wrapped_names(copy, family, form):
    source, expected = copy(family)
    rename(source, WRAPPED[form])
    notes = assert_both_right(source, expected)
    assert "is read as" in notes or form == "no base prefix"


@pytest.mark.parametrize("form", ["compiled under DDP", "doubled", "an attribute of a trainer"])
def test_wrapped_names_of_a_vision_model(copy, saved, tmp_path, form):
    source, expected = copy("llava")
    rename(source, WRAPPED[form])
    assert_reference_is(source, expected)
    plain, found = (
        convert(each, tmp_path / f"{each.name}-out").files for each in (saved("llava")[0], source)
    )
    assert found["model.safetensors"] == plain["model.safetensors"]


def test_a_pickled_run_with_its_optimizer(copy):
    source, expected = copy("llama")
    state = {
        f"_forward_module.{name}": value for name, value in load_file(source / "model.safetensors").items()
    }
    (source / "model.safetensors").unlink()
    torch.save(
        {"state_dict": state, "optimizer": {"step": torch.ones(1)}, "epoch": 3}, source / "pytorch_model.bin"
    )
    assert_both_right(source, expected)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "name",
    [
        "v_head.summary.weight",
        "model.layers.0.mlp.up_proj._extra_state",
        "ref_model.lm_head.weight",
        "medusa_head.0.1.weight",
        "model.layers.0.self_attn.k_scale",
    ],
)
def test_a_tensor_of_trainings_is_dropped_with_a_note(copy, tmp_path, family, name):
    source, expected = copy(family)
    with edited_tensors(source) as tensors:
        tensors[name] = torch.ones(1, 96)
    assert f"Only training uses the tensor {name}" in assert_right(source, tmp_path / "out", expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("task", "labels", "words"),
    [
        ("SequenceClassification", 1, "reward model"),
        ("SequenceClassification", 5, "classifier with 5 labels"),
        ("TokenClassification", 3, "classifier with 3 labels"),
    ],
)
def test_a_classifier_is_named(saved, tmp_path, family, task, labels, words):
    config = transformers.AutoConfig.from_pretrained(saved(family)[0], num_labels=labels)
    getattr(transformers, f"AutoModelFor{task}").from_config(config).save_pretrained(tmp_path / "source")
    assert_refused(tmp_path / "source", tmp_path, words, task)
    tiny.edit_json(tmp_path / "source/config.json", drop=["architectures"])
    assert_refused(tmp_path / "source", tmp_path, words)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("prefix", ["", "model.", "_orig_mod."])
def test_a_backbone_is_named(copy, tmp_path, family, prefix):
    source, _ = copy(family)
    rename(source, lambda name: "lm_head" not in name and prefix + name.removeprefix("model."))
    assert_refused(source, tmp_path, "backbone")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("form", ["whole", "injected", "alone"])
def test_an_unmerged_lora_is_named(copy, tmp_path, family, form):
    source, _ = copy(family)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=family == "gpt2"))
    states = {"whole": wrapped.state_dict(), "injected": model.state_dict()}
    with edited_tensors(source) as tensors:
        tensors.clear()
        tensors |= states.get(form) or peft.get_peft_model_state_dict(wrapped)
    assert_refused(source, tmp_path, "LoRA", "save_pretrained" if form == "alone" else "merge_and_unload")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "shard",
    [
        lambda name, tensor: (name, tensor.new_zeros(0)),
        lambda name, tensor: (name, tensor.flatten()[: tensor.numel() // 2]),
        lambda name, tensor: (name.replace("weight", "_fsdp_wrapped_module._flat_param"), tensor.flatten()),
    ],
)
def test_weights_that_were_never_gathered(copy, tmp_path, family, shard):
    source, _ = copy(family)
    with edited_tensors(source) as tensors:
        tensors |= dict(shard(name, tensors.pop(name)) for name in list(tensors) if tensors[name].ndim == 2)
    assert_refused(source, tmp_path, "never gathered")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("__0_0.distcp", "never gathered"),
        ("zero_to_fp32.py", "never gathered"),
        ("model_index.json", "diffusion"),
    ],
)
def test_a_folder_with_no_weights_of_a_language_model(source, tmp_path, name, words):
    (source / "model.safetensors").rename(source / name)
    assert_refused(source, tmp_path, words)


def test_t5_is_named(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    assert_refused(tmp_path / "source", tmp_path, "encoder-decoder", "T5ForConditionalGeneration")


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_vl", "qwen3_vl", "idefics3"])
def test_a_stripped_tower_leaves_a_text_model(copy, family):
    source, expected = copy(family)
    rename(source, lambda name: "vis" not in name and name)
    # mlx-lm rounds Gemma 3's embedding scale.
    assert "text-only" in assert_both_right(source, expected, 2e-3 if family == "gemma3" else 1e-4)


def test_a_text_config_leaves_the_tower_out(copy):
    source, expected = copy("llava")
    (source / "config.json").write_text(json.dumps(config_of(source)["text_config"]))
    assert "describes a text model" in assert_both_right(source, expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"vocab_size": 317}),
        ("qwen3", {"vocab_size": 384}),
        ("gpt2", {"vocab_size": 319, "layer_norm_epsilon": "1e-05"}),
        ("llama", {"pad_token_id": 320}),
        ("llama", {"hidden_size": 96.0, "eos_token_id": "1", "use_cache": None, "dtype": "bf16"}),
        ("llama", {"model_type": None}),
        ("qwen3", {"layer_types": ["full_attention"] * 6}),
        ("qwen3", {"num_hidden_layers": 6}),
        ("lfm2", {"layer_types": ["conv", "conv", "full_attention"] * 2}),
    ],
)
def test_a_config_that_the_tensors_settle_is_mended(copy, tmp_path, family, changes):
    source, expected = copy(family)
    tiny.edit_json(source / "config.json", **changes)
    notes = assert_both_right(source, expected)
    assert all(key in notes for key in changes)
    checkpoint = float_source(source, None, Options())
    for folder in (tmp_path / "out", checkpoint.folder()):
        assert transformers.AutoConfig.from_pretrained(folder).vocab_size == 320


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rms_norm_eps": None}),
        ("llama", {"num_attention_heads": 5}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"] * 3}),
        ("qwen3", {"intermediate_size": 160}),
        ("mixtral", {"num_hidden_layers": 5}),
    ],
)
def test_any_other_is_refused_by_key(copy, tmp_path, family, changes):
    source, _ = copy(family)
    tiny.edit_json(source / "config.json", **changes)
    assert_refused(source, tmp_path, *changes)


def test_a_rule_that_only_transformers_knows_is_met_before_writing(source, tmp_path):
    tiny.edit_json(source / "config.json", layer_types=["full_attention", "fast"])
    result = tiny.run("convert", source, "-o", tmp_path / "out")
    assert result.exit_code == 2 and "layer_types" in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "mixtral"])
def test_a_renamed_family_is_suggested_and_converts(copy, tmp_path, family):
    source, expected = copy(family)
    tiny.edit_json(source / "config.json", model_type="acme", architectures=["AcmeForCausalLM"])
    assert_refused(source, tmp_path, f"--model-type {family}.")
    assert_right(source, tmp_path / "out", expected, "--model-type", family.upper())
    assert_reference_is(source, expected, model_type=family)


def test_spelling_alone_suggests_nothing(source, tmp_path):
    rename(source, lambda name: name.replace("mlp", "ffn"))
    tiny.edit_json(source / "config.json", model_type="llama5", drop=["architectures"])
    assert_refused(source, tmp_path, "'llama5'. Try a newer")
    assert_refused(source, tmp_path, "is no llama", flags=("--model-type", "llama"))
    assert_refused(source, tmp_path, "--model-type cannot be 'lama'", flags=("--model-type", "lama"))


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class AcmeConfig(LlamaConfig):
    model_type = "acme"

class Acme(LlamaForCausalLM):
    config_class = AcmeConfig

    def forward(self, *arguments, **settings):
        output = super().forward(*arguments, **settings)
        output.logits = 2 * output.logits
        return output
"""


def test_verify_holds_a_treated_model_to_its_own_code(source, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (source / "acme.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "acme.AcmeConfig", "AutoModelForCausalLM": "acme.Acme"}
    tiny.edit_json(source / "config.json", model_type="acme", auto_map=classes)
    folder = convert(source, tmp_path / "out", model_type="llama").folder
    with pytest.raises(UntrustedCode):
        verify(folder)
    assert not verify(folder, trust_remote_code=True).passed


def test_several_mends_at_once_verify(source, tmp_path):
    rename(source, WRAPPED["compiled under DDP"])
    stale = {"quant_method": "awq", "bits": 4}
    tiny.edit_json(source / "config.json", model_type="acme", vocab_size=300, quantization_config=stale)
    report = verify(convert(source, tmp_path / "out", model_type="llama", bits=8).folder)
    assert report.passed and any("--model-type" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    "name", ["acme/runs/final/hf", "https://huggingface.co/acme/runs/tree/main/final/hf", "acme/runs"]
)
def test_a_model_in_a_subfolder_of_a_repo(hub, source, tmp_path, logits, name):
    inner = shutil.copytree(source, tmp_path / "repo/final/hf")
    for file in [*inner.glob("tok*"), *inner.glob("chat*")]:
        file.rename(tmp_path / "repo" / file.name)
    hub.serve("acme/runs", tmp_path / "repo")
    assert_right(name, tmp_path / "out", logits, *["--stream"] * name.endswith("runs"))
    assert (tmp_path / "out/tokenizer.json").is_file()
    checkpoint = float_source(
        json.loads((tmp_path / "out/conversion.json").read_text())["source"], None, Options()
    )
    assert {"config.json", "tokenizer.json"} <= {file.name for file in checkpoint.folder().iterdir()}


def test_a_folder_of_runs(source, tmp_path, logits):
    shutil.copytree(source, tmp_path / "runs/checkpoint-1")
    assert "checkpoint-1" in assert_right(tmp_path / "runs", tmp_path / "first", logits)
    shutil.copytree(source, tmp_path / "runs/checkpoint-2")
    assert_refused(tmp_path / "runs", tmp_path, "checkpoint-1, checkpoint-2")


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_text", "deepseek_v3", "falcon_h1"])
@torch.no_grad()
def test_our_own_folder_gives_pytorch_the_model_again(tmp_path, family):
    """Its weights are transposed, offset, split in two ways, or scaled."""
    expected = save_family(tmp_path / "source", family)(torch.tensor(tiny.IDS), use_cache=False).logits
    assert_reference_is(convert(tmp_path / "source", tmp_path / "out").folder, expected)


def test_a_subfolder_takes_the_tokenizer_beside_it(source, tmp_path, logits):
    (source / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (source / name).rename(source / "model" / name)
    assert_right(source, tmp_path / "out", logits)
    recorded = json.loads((tmp_path / "out/conversion.json").read_text())["source"]
    assert (tmp_path / "out/tokenizer.json").is_file() and float_source(
        recorded, None, Options()
    ).has_tokenizer


@pytest.mark.parametrize("key", ["head_dim", "num_key_value_heads"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_key_that_was_left_out_is_taken_from_the_projections(copy, family, key):
    source, expected = copy(family)
    tiny.edit_json(source / "config.json", drop=[key])
    assert f"{key} is missing" in assert_both_right(source, expected)


def test_what_a_careless_save_lost_is_named(source, tmp_path):
    with edited_tensors(source) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"] = torch.zeros(128 * 128, 1, dtype=torch.uint8)
    assert_refused(source, tmp_path, "bitsandbytes", "quant_state")
    rename(source, lambda name: "norm" in name and name)
    assert_refused(source, tmp_path, "never gathered")


def test_a_vision_backbone_is_named(copy, tmp_path):
    source, _ = copy("qwen3_5")
    tiny.edit_json(source / "config.json", tie_word_embeddings=False)
    rename(source, lambda name: "lm_head" not in name and name.removeprefix("model."))
    assert_refused(source, tmp_path, "backbone")


def test_image_settings_that_were_left_out_are_transformers(copy, tmp_path):
    source, _ = copy("qwen3_5")
    (source / "processor_config.json").unlink(missing_ok=True)
    (source / "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessorFast"}')
    assert "image settings" in converted(source, tmp_path / "out")
    written = json.loads((tmp_path / "out/preprocessor_config.json").read_text())
    assert written["image_std"] == list(transformers.Qwen2VLImageProcessorPil().image_std)
