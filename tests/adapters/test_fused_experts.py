"""PEFT's adapters on experts that transformers holds as one tensor."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from mlx_assay.checkpoint.lora import open_adapter
from mlx_assay.checkpoint.lora.places import Places
from mlx_assay.errors import InputError
from tests import tiny
from tests.adapters import made

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = 4


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its `gate_up_proj` is square, so no shape shows a transposed update."""
    folder = tmp_path_factory.mktemp("base")
    return tiny.save_model(folder, "mixtral", num_local_experts=EXPERTS, intermediate_size=64)


def assert_merges(base, adapter, expected):
    result = tiny.run("convert", base, "--adapter", adapter, "-o", output := adapter.with_name("out"))
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(tiny.stock_logits(output), expected, atol=1e-4)


def test_each_layer_may_target_another_parameter(base, tmp_path):
    targets = ["0.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"]
    made.save_peft(tmp_path, base, target_parameters=targets)
    updates = {name for name in open_adapter(tmp_path).updates if ".experts.0." in name}
    names = ("0.mlp.experts.0.gate_proj", "0.mlp.experts.0.up_proj", "1.mlp.experts.0.down_proj")
    assert updates == {f"model.layers.{name}" for name in names}


def test_the_layout_before_0_19_1_gives_the_same_model(base, tmp_path):
    adapter = tmp_path / "adapter"
    expected = made.save_peft(adapter, base, target_parameters=["experts.gate_up_proj"])
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name in [name for name in tensors if "experts.lora_A" in name]:
        # A is `[expert · rank, first axis]`, and B `[second axis, rank · expert]`.
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.unflatten(1, (-1, EXPERTS)).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[other] = a.unflatten(0, (EXPERTS, -1)).permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, adapter / "adapter_model.safetensors")
    tiny.edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    assert_merges(base, adapter, expected)


def test_a_stack_that_takes_no_adapter_is_not_blamed_on_the_adapter():
    places = Places({"model.layers.0.mlp.experts.down_proj": (4, 8, 8)})
    with pytest.raises(InputError, match="Merge it in PEFT"):
        places.require("model.layers.0.mlp.experts.0.gate_proj.weight", (8, 8))
