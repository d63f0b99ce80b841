import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.lora import open_adapter, starts, with_adapter
from mlx_assay.checkpoint.tensor import BFLOAT16
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.reference.merges import merge_opinions
from mlx_assay.transforms.adapters import moved_adapter
from mlx_assay.transforms.moves import Join
from tests import tiny
from tests.adapters import made

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BASES = {
    "llama": ("llama", {"tie_word_embeddings": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "phi3": ("phi3", {}),
    "gpt2": ("gpt2", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 64}),
    "granitemoe": ("granitemoe", {"num_local_experts": 4}),
}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ENDS = ["embed_tokens", "down_proj", "lm_head"]
PEFT_CASES = {
    "plain": ("llama", {}),
    "rslora": ("llama", {"use_rslora": True, "target_modules": "all-linear"}),
    "patterns": ("llama", {"rank_pattern": {"1.self_attn.q_proj": 9}, "alpha_pattern": {"v_.*": 3}}),
    "dora": ("qwen2", {"use_dora": True}),
    "biases": ("qwen2", {"bias": "all"}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"], "layers_to_transform": [1]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "conv1d dora": ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied head": ("tied", {"target_modules": ["lm_head"]}),
    "tied, saved": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied, saved": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "new tokens": ("tied", {"vocabulary": 384}),
    "new tokens, adapted": ("tied", {"vocabulary": 384, "target_modules": ["lm_head"]}),
    "experts": ("mixtral", {"target_parameters": EXPERTS}),
    "all of a mixture": ("mixtral", {"target_modules": "all-linear"}),
    "stacked experts": ("granitemoe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "lora bias": ("qwen2", {"lora_bias": True, "bias": "lora_only"}),
    "embedding dora": ("tied", {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}),
    "ia3": (
        "qwen2",
        {"target_modules": ["v_proj", "o_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
    ),
    "conv1d ia3": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "feedforward_modules": ["c_proj"]}),
    "tied ia3": ("tied", {"target_modules": ["lm_head"], "feedforward_modules": []}),
    "pissa": ("llama", {"init_lora_weights": "pissa", "target_modules": "all-linear"}),
    "pissa dora": ("llama", {"init_lora_weights": "pissa", "use_dora": True, "target_modules": ENDS}),
    "tied pissa": ("tied", {"init_lora_weights": "pissa", "target_modules": ["lm_head"]}),
    "pissa, trained tokens": ("llama", {"init_lora_weights": "pissa", "trainable_token_indices": [3, 9]}),
    "olora": ("llama", {"init_lora_weights": "olora", "use_rslora": True, "target_modules": "all-linear"}),
    "conv1d olora": ("gpt2", {"init_lora_weights": "olora", "target_modules": ["c_attn", "c_proj"]}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return {name: tiny.save_model(root / name, kind, **sizes) for name, (kind, sizes) in BASES.items()}


@pytest.fixture
def adapter(bases, tmp_path):
    made.save_peft(tmp_path / "adapter", bases["llama"])
    return tmp_path / "adapter"


def saved(checkpoint, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    tensors = {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_makers_agree(merged):
    opinions = list(
        merge_opinions(merged.source.base, merged.source.adapter, merged, trust_remote_code=False)
    )
    assert opinions
    assert [opinion for opinion in opinions if opinion.error or opinion.shared] == []


@pytest.mark.parametrize("case", PEFT_CASES)
def test_merged_tensors_give_pefts_logits(bases, tmp_path, case):
    base, settings = PEFT_CASES[case]
    expected = made.save_peft(tmp_path / "adapter", bases[base], **settings)
    merged = with_adapter(open_checkpoint(bases[base]), tmp_path / "adapter")
    assert np.abs(tiny.torch_logits(saved(merged, tmp_path / "merged")) - expected).max() < 1e-4
    assert np.abs(tiny.torch_logits(bases[base]) - expected[..., :320]).max() > 0.01 or case == "new tokens"
    assert_makers_agree(merged)
    if case.startswith("kept tied") or case == "new tokens":
        assert merged.config["tie_word_embeddings"] and "lm_head.weight" not in merged.tensors


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ("llama", {"layers": 1}),
        ("llama", {"kind": "dora"}),
        ("tied", {"keys": ["model.embed_tokens"]}),
        ("mixtral", {}),
        ("granitemoe", {}),
    ],
)
def test_merged_tensors_give_mlx_lms_logits(bases, tmp_path, base, settings):
    convert(bases[base], tmp_path / "mlx")
    expected = made.save_mlx_lm(tmp_path / "adapter", tmp_path / "mlx", **settings)
    merged = with_adapter(open_checkpoint(bases[base]), tmp_path / "adapter")
    assert np.abs(tiny.torch_logits(saved(merged, tmp_path / "merged")) - expected).max() < 1e-4
    assert_makers_agree(merged)
    merged = with_adapter(open_checkpoint(tmp_path / "mlx"), tmp_path / "adapter")
    assert_makers_agree(merged)
    assert np.abs(tiny.stock_logits(saved(merged, tmp_path / "merged-mlx")) - expected).max() < 1e-4


@pytest.mark.parametrize("case", ["dora", "conv1d dora", "stacked experts", "embedding dora", "conv1d ia3"])
def test_any_run_of_elements_equals_the_same_run_of_the_whole(bases, tmp_path, case):
    base, settings = PEFT_CASES[case]
    made.save_peft(tmp_path / "adapter", bases[base], **settings)
    merged = with_adapter(open_checkpoint(bases[base]), tmp_path / "adapter", BFLOAT16)
    changed = [tensor for tensor in merged.tensors.values() if tensor.dtype == BFLOAT16]
    assert changed
    for tensor in changed:
        start, stop = sorted(np.random.default_rng(0).integers(tensor.size, size=2).tolist())
        assert np.array_equal(tensor.read_flat(start, stop), tensor.read().reshape(-1)[start:stop])


def test_the_fingerprint_follows_the_adapter(bases, adapter):
    base = open_checkpoint(bases["llama"])
    first = with_adapter(base, adapter).fingerprint()
    assert base.fingerprint() != first == with_adapter(base, adapter).fingerprint()
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=1)
    assert with_adapter(base, adapter).fingerprint() != first


def test_a_tokenizer_saved_with_the_adapter_wins(bases, adapter):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(bases["llama"] / name, adapter)
    tiny.edit_json(adapter / "tokenizer_config.json", chat_template="tuned")
    merged = with_adapter(open_checkpoint(bases["llama"]), adapter)
    assert "chat_template.jinja" not in merged.companions
    assert json.loads((merged.folder() / "tokenizer_config.json").read_text())["chat_template"] == "tuned"
    assert (merged.folder() / "generation_config.json").is_file()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "LOHA"}, "only LoRA and IA3"),
        ({"peft_type": "PREFIX_TUNING"}, "No weights can hold"),
        ({"peft_type": "IA3"}, "do not fit"),
        ({"lora_bias": True}, "do not fit"),
        ({"init_lora_weights": "pissa_niter_4"}, "randomized SVD"),
        ({"init_lora_weights": "corda"}, "data that the adapter does not hold"),
        ({"init_lora_weights": "loftq"}, "quantizing"),
        ({"init_lora_weights": ["new"]}, "is unknown"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"r": 5}, "do not fit"),
        ({"r": 0}, "do not fit"),
        ({"use_dora": True}, "do not fit"),
        ({"lora_alpha": "16"}, "lora_alpha .* must be a number"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(bases, adapter, changes, message):
    tiny.edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        with_adapter(open_checkpoint(bases["llama"]), adapter)


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        ("llama", {"lora_bias": True}, "has none there"),
        ("tied", {"init_lora_weights": "pissa", "target_modules": ["lm_head"]}, "tied head"),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias")
def test_an_adapter_that_this_model_cannot_hold_is_refused(bases, tmp_path, base, settings, message):
    made.save_peft(tmp_path, bases[base], **settings)
    tensors = load_file(weights := tmp_path / "adapter_model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "base_layer" not in name}, weights)
    with pytest.raises(InputError, match=message):
        with_adapter(open_checkpoint(bases[base]), tmp_path)


@pytest.mark.parametrize("case", ["ia3", "olora"])
def test_what_depends_on_the_weights_is_refused_where_they_are_fused(bases, tmp_path, case):
    base, settings = PEFT_CASES[case]
    made.save_peft(tmp_path, bases[base], **settings)
    with pytest.raises(InputError, match="fuses or splits"):
        moved_adapter(
            open_adapter(tmp_path), [Join("qkv_proj", ("q_proj", "k_proj", "v_proj"), (128, 64, 64))]
        )


def test_peft_catches_a_wrong_decomposition(bases, tmp_path, monkeypatch):
    made.save_peft(tmp_path, bases["llama"], init_lora_weights="pissa")
    right = starts._decomposed
    monkeypatch.setattr(starts, "_decomposed", lambda weight, _, rank: right(weight, "olora", rank))
    merged = with_adapter(open_checkpoint(bases["llama"]), tmp_path)
    with pytest.raises(AssertionError, match="q_proj"):
        assert_makers_agree(merged)


def test_no_tensor_is_dropped(bases, adapter):
    weights = adapter / "adapter_model.safetensors"
    tensors = load_file(weights)
    first = next(name for name in tensors if "lora_A" in name)
    for changed, message in [
        (tensors | {"base_model.model.score.weight": np.ones((2, 128), "f")}, "no place .* score.weight"),
        ({name: tensor for name, tensor in tensors.items() if name != first}, "do not fit"),
        (tensors | {first: np.ones((4, 64), "f")}, r"shape \[128, 64\]"),
        (tensors | {first: np.full((4, 128), np.nan, "f")}, "NaN"),
    ]:
        save_file(changed, weights)
        with pytest.raises(InputError, match=message):
            for tensor in with_adapter(open_checkpoint(bases["llama"]), adapter).tensors.values():
                tensor.read()
