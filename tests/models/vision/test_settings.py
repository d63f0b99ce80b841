"""A vision model's settings reach mlx-vlm, and what it cannot take is named."""

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.models.registry import family_for
from mlx_assay.models.vision.stock import stock_logits
from mlx_assay.publish import publish
from tests import tiny
from tests.inputs.checks import assert_refused, config_of, edited_tensors
from tests.models.every_family import save_family
from tests.models.vision import made, others


def test_nested_image_settings_get_the_file_that_mlx_vlm_reads(tmp_path):
    config = {"model_type": "paddleocr_vl", "vision_config": {"patch_size": 14}}
    tiny.edit_json(made.save_llava(tmp_path) / "config.json", **config)
    source = open_checkpoint(tmp_path)
    files = family_for(config).json_files(source, config)
    assert files["preprocessor_config.json"] == source.json("processor_config.json")["image_processor"]


def test_a_period_of_layers_is_taken_from_their_list(tmp_path):
    text = config_of(source := others.save(tmp_path / "source", "qwen3_5"))["text_config"]
    del text["rope_parameters"]["mrope_section"]
    text.pop("full_attention_interval", None)
    tiny.edit_json(source / "config.json", text_config=text)
    written = config_of(convert(source, tmp_path / "out").folder)["text_config"]
    assert (written["full_attention_interval"], written["rope_parameters"]["mrope_section"]) == (
        2,
        [11, 11, 10],
    )


def test_a_text_model_that_only_mlx_vlm_defines(tmp_path):
    save_family(tmp_path / "source", "kolibri1")
    folder = convert(tmp_path / "source", tmp_path / "out").folder
    found = stock_logits(folder, {"input_ids": tiny.IDS})
    assert abs(found - tiny.torch_logits(tmp_path / "source")).max() < 1e-4
    card = publish(folder, "ada/tiny", dry_run=True, override_gate=True).card
    assert "from mlx_vlm import" in card and "picture" not in card and "image-text-to-text" not in card


def test_a_sound_checkpoint_is_not_called_damaged(tmp_path):
    save_family(source := tmp_path / "source", "hy_v4")
    assert_refused(source, tmp_path, "transformers loads this checkpoint", "hy_v4")
    with edited_tensors(source) as tensors:
        del tensors["model.norm.weight"]
    assert_refused(source, tmp_path, "come from the same model")
