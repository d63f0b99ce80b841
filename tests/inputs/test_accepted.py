"""Checkpoints as people have them. Stock mlx-lm runs each result, against transformers."""

import codecs
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from mlx_lm import load
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.inputs.checks import assert_refused, assert_right, config_of, converted, edited_tensors

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3"])
def test_without_a_tie_key_transformers_default_holds(tmp_path, out, family):
    sizes = {"head_dim": 32, "hidden_size": 64, "layer_types": ["sliding_attention", "full_attention"]}
    source = tiny.save_model(tmp_path / "source", family, **(sizes if family == "gemma3_text" else {}))
    tiny.edit_json(source / "config.json", drop=["tie_word_embeddings"])
    assert_right(source, out)
    assert config_of(out)["tie_word_embeddings"] == (family == "gemma3_text")


def test_a_family_that_is_untied_by_default_must_have_its_head(tied, tmp_path):
    tiny.edit_json(tied / "config.json", drop=["tie_word_embeddings"])
    assert_refused(tied, tmp_path, HEAD)


def test_an_identical_tied_head_is_dropped(tied, out):
    with edited_tensors(tied) as tensors:
        tensors[HEAD] = tensors[EMBEDDING]
    assert_right(tied, out)
    assert HEAD not in load_file(out / "model.safetensors")


@pytest.mark.parametrize("row", [0, 150])
def test_a_tied_head_that_differs_anywhere_is_kept(tied, out, row):
    with edited_tensors(tied) as tensors:
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][row] *= -1
    assert "differs" in assert_right(tied, out)
    assert config_of(out)["tie_word_embeddings"] is False


def test_a_tied_model_that_stores_only_its_head(tied, out):
    with edited_tensors(tied) as tensors:
        tensors[HEAD] = tensors.pop(EMBEDDING)
    assert_right(tied, out)


def test_a_tied_model_saved_without_its_prefix(tied, out):
    transformers.AutoModel.from_pretrained(tied).save_pretrained(tied)
    assert_right(tied, out)


def test_a_tie_flag_in_the_text_config_only(tied, out):
    expected = tiny.torch_logits(tied)
    text = {"tie_word_embeddings": True}
    tiny.edit_json(tied / "config.json", drop=["tie_word_embeddings"], text_config=text)
    assert_right(tied, out, expected)


def test_weight_files_that_the_index_does_not_list_are_ignored(sharded, out, logits):
    for name in ("model-00009-of-00009", "consolidated"):
        save_file({"model.norm.weight": torch.zeros(128)}, sharded / f"{name}.safetensors")
    assert_right(sharded, out, logits)


def test_a_stale_index_beside_a_whole_file(source, originals, out, logits):
    shutil.copy(originals / "sharded/model.safetensors.index.json", source)
    save_file({"norm.weight": torch.zeros(128)}, source / "consolidated.safetensors")
    assert_right(source, out, logits)


def test_a_whole_set_of_shards_needs_no_index(sharded, out, logits):
    (sharded / "model.safetensors.index.json").unlink()
    assert_right(sharded, out, logits)


@pytest.mark.parametrize("form", ["zip", "before PyTorch 1.6", "views", "bfloat16"])
def test_a_pytorch_file(source, out, form):
    with edited_tensors(source) as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if form == "bfloat16"}
    expected = tiny.torch_logits(source)
    state = load_file(source / "model.safetensors")
    if form == "views":
        state[HEAD], state[EMBEDDING] = torch.cat([state[HEAD], state[EMBEDDING]]).T.contiguous().T.chunk(2)
    torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization="before" not in form)
    (source / "model.safetensors").unlink()
    assert_right(source, out, expected)


def test_sharded_pytorch_files(sharded, out, logits):
    def renamed(text):
        return text.replace("model-", "pytorch_model-").replace(".safetensors", ".bin")

    for file in sharded.glob("*.safetensors"):
        torch.save(load_file(file), file.with_name(renamed(file.name)))
        file.unlink()
    index = sharded / "model.safetensors.index.json"
    (sharded / "pytorch_model.bin.index.json").write_text(renamed(index.read_text()))
    index.unlink()
    assert_right(sharded, out, logits)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_stored_buffers_are_dropped(tmp_path, out, family):
    source = tiny.save_model(tmp_path / "source", family)
    with edited_tensors(source) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
        tensors["model.layers.1.self_attn.masked_bias"] = torch.tensor(-1e4)
        tensors["model.position_ids"] = torch.arange(2048)
    assert assert_right(source, out) == ""


def test_mixed_dtypes_lose_nothing(source, out):
    with edited_tensors(source) as tensors:
        for index, name in enumerate(tensors):
            tensors[name] = tensors[name].to([torch.float16, torch.bfloat16, torch.float32][index % 3])
    assert_right(source, out)


def test_json_as_windows_editors_save_it(sharded, out, logits):
    tiny.edit_json(sharded / "generation_config.json", eos_token_id=[1, 5])
    for file in (*sharded.glob("*.json"), *sharded.glob("*.jinja")):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert_right(sharded, out, logits)
    tokenizer = load(out)[1]
    assert tokenizer.eos_token_ids == {1, 5}
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}])[0] == 3


@pytest.mark.parametrize("place", ["alone", "beside the weights", "by the flag", "beside, and by the flag"])
def test_an_adapter_is_merged_once(source, tmp_path, out, logits, place):
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source), settings)
    adapter = source if "beside" in place else tmp_path / "adapter"
    model.save_pretrained(adapter)
    expected = model(torch.tensor(tiny.IDS)).logits.detach().numpy()
    assert np.abs(expected - logits).max() > 0.1
    flags = ("--adapter", adapter) if "flag" in place else ()
    assert_right(adapter if place == "alone" else source, out, expected, *flags)


def test_odd_paths_links_and_a_read_only_source(source, tmp_path, logits):
    linked = tmp_path / "mon modèle [模型]"
    linked.mkdir()
    for file in source.iterdir():
        (linked / file.name).symlink_to(file)
        file.chmod(0o444)
    (tmp_path / "link").symlink_to(linked)
    source.chmod(0o555)
    output = tmp_path / "résultat *final*"
    converted(tmp_path / "link", output)
    source.chmod(0o755)
    assert not any(file.is_symlink() for file in output.iterdir())
    np.testing.assert_allclose(tiny.stock_logits(output.rename(tmp_path / "plain")), logits, atol=1e-4)


def test_an_empty_output_folder(source, out, logits):
    out.mkdir()
    assert_right(source, out, logits)


def test_companions_carry_over_byte_for_byte(source, out):
    for name in (
        "tokenizer.model",
        "LICENSE",
        "NOTICE",
        "USE_POLICY.md",
        "additional_chat_templates/tools.jinja",
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(f"{name} ©\r\n".encode())
    for name in ("special_tokens_map", "preprocessor_config", "processor_config", "chat_template"):
        (source / f"{name}.json").write_text('{ "b":1,\t"a":2 }')
    converted(source, out)
    for file in source.rglob("*.*"):
        if file.name not in ("config.json", "model.safetensors"):
            assert (out / file.relative_to(source)).read_bytes() == file.read_bytes()
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in ("LICENSE", "NOTICE"))


@pytest.mark.parametrize(
    ("in_config", "in_generation", "is_rewritten"),
    [(3, [3, 4], False), (1, [3, 4], False), ([3, 4], 4, True)],
)
def test_stock_mlx_lm_stops_on_every_id_that_any_file_names(
    source, out, in_config, in_generation, is_rewritten
):
    tiny.edit_json(source / "config.json", eos_token_id=in_config)
    tiny.edit_json(source / "generation_config.json", eos_token_id=in_generation)
    assert ("gains the stop id 3" in converted(source, out)) == is_rewritten
    assert load(out)[1].eos_token_ids == {1, 3, 4}
    assert set(config_of(out)["eos_token_id"]) >= {3, 4}
    before, after = (json.loads((folder / "generation_config.json").read_text()) for folder in (source, out))
    assert (before != after) == is_rewritten


def test_cap_context_makes_stock_mlx_lm_exact(tmp_path, out):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    source = tiny.save_model(
        tmp_path / "source", "phi3", rope_parameters=rope, original_max_position_embeddings=64
    )
    assert "long factors for the first 64" in converted(source, tmp_path / "uncapped", "--context", "max")
    assert assert_right(source, out, None, "--cap-context") == ""
