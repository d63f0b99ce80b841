import json

import numpy as np
import pytest

from mlx_assay.convert import convert
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import Options
from mlx_assay.errors import InputError
from mlx_assay.units import parse_size
from tests import tiny

MOE = "model.layers.0.block_sparse_moe"
ATTENTION = "model.layers.0.self_attn"


def widths(source, **options):
    plan = plan_job(source, None, Options(**options)).plan
    return {tensor.module: str(tensor.width) for tensor in plan.tensors if tensor.width}


def test_nothing_is_quantized_unless_asked(llama):
    plan = plan_job(llama, None, Options()).plan
    assert plan.bits_per_weight == 16
    assert "quantization" not in plan.config


def test_experts_only(mixtral):
    chosen = widths(mixtral, bits=4, experts_only=True)
    assert len(chosen) == 6
    assert all("switch_mlp" in module for module in chosen)


@pytest.mark.parametrize("glob", ["experts", "*experts*", "*.experts.*", "switch_mlp", "*block_sparse_moe*"])
def test_a_rule_for_experts_leaves_the_router(mixtral, glob):
    chosen = widths(mixtral, bits=8, rules=[f"{glob}=3/32"])
    assert chosen[f"{MOE}.switch_mlp.up_proj"] == "3/32"
    assert chosen[f"{ATTENTION}.q_proj"] == "8/64"
    assert f"{MOE}.gate" not in chosen


def test_a_rule_that_names_only_routers_reaches_them(mixtral):
    assert widths(mixtral, rules=["router=8"]) == {
        f"model.layers.{n}.block_sparse_moe.gate": "8/64" for n in (0, 1)
    }


def test_the_last_rule_wins_however_it_is_typed(llama):
    chosen = widths(llama, bits=4, rules=["attention=6", " *Layers.0.*.Q_PROJ = Float", "lm_head=8 / 32"])
    assert f"{ATTENTION}.q_proj" not in chosen
    assert (chosen[f"{ATTENTION}.k_proj"], chosen["lm_head"]) == ("6/64", "8/32")


def test_the_familys_own_widths_are_kept(tmp_path):
    chosen = widths(tiny.save_model(tmp_path, "granitemoe"), bits=4)
    assert (chosen[f"{ATTENTION}.o_proj"], chosen[f"{ATTENTION}.q_proj"]) == ("8/64", "4/64")
    assert f"{MOE}.router.layer" not in chosen


@pytest.mark.parametrize(("inputs", "width", "note"), [(96, "4/32", "groups of 32"), (80, None, "floats")])
def test_a_group_that_does_not_divide_is_narrowed_or_dropped(tmp_path, inputs, width, note):
    source = tiny.save_model(tmp_path / "source", intermediate_size=inputs)
    assert widths(source, bits=4).get("model.layers.0.mlp.down_proj") == width
    [said] = convert(source, tmp_path / "out", bits=4).notes
    assert note in said
    assert "down_proj" in said
    assert (
        np.corrcoef(tiny.stock_logits(tmp_path / "out").ravel(), tiny.torch_logits(source).ravel())[0, 1]
        > 0.9
    )


def test_the_config_lists_every_module_that_differs(mixtral, tmp_path):
    convert(mixtral, tmp_path / "out", bits=8, rules=["lm_head=6/32", "*0.self_attn.v_proj=float"])
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["quantization"] == config["quantization_config"]
    assert config["quantization"] == {
        "bits": 8,
        "group_size": 64,
        "mode": "affine",
        "lm_head": {"bits": 6, "group_size": 32, "mode": "affine"},
        f"{ATTENTION}.v_proj": False,
        f"{MOE}.gate": False,
        "model.layers.1.block_sparse_moe.gate": False,
    }
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"
    assert np.median(np.abs(tiny.stock_logits(tmp_path / "out") - tiny.torch_logits(mixtral))) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 7}, "Choose 2, 3, 4, 5, 6 or 8"),
        ({"bits": 0}, "Choose 2, 3, 4, 5, 6 or 8"),
        ({"bits": 4, "group_size": 48}, "Choose 32, 64 or 128"),
        ({"bits": 8, "mode": "mxfp4"}, "mxfp4 has 4 bits"),
        ({"group_size": 32}, "Nothing would be quantized"),
        ({"bits": 4, "bpw": 4.5}, "only one"),
        ({"bpw": float("nan")}, "--bpw cannot be"),
        ({"dtype": "int8"}, "Choose bfloat16"),
        ({"bits": 4, "experts_only": True}, "no experts"),
        ({"rules": ["down_proj"]}, "is not GLOB=BITS"),
        ({"rules": ["dwon_proj=4"]}, "matches no module"),
        ({"bits": 4, "calibration": "a.txt"}, "Add --effort low"),
    ],
)
def test_bad_options_name_the_way_out(llama, options, message):
    with pytest.raises(InputError, match=message):
        widths(llama, **options)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GB", 2e9),
        (" 2 gb", 2e9),
        ("2G", 2e9),
        ("1.5 Gb", 1.5e9),
        ("75.9MB", 75.9e6),
        ("2GiB", 2**31),
        (99, 99),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "1,5GB", "-2GB", "0", "2 gigs"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(InputError, match="is not a size"):
        parse_size(text)
