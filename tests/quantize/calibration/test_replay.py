"""What calibration finds out about a block by running it."""

from contextlib import contextmanager

import pytest
import torch

from mlx_assay.convert.api import plan_job
from mlx_assay.convert.calibrated import source_model, targets
from mlx_assay.convert.options import Options
from mlx_assay.quantize.calibration.replay import Replay
from mlx_assay.quantize.calibration.structure import find_remainder, find_stages, find_writers
from mlx_assay.quantize.calibration.target import in_layer
from mlx_assay.quantize.calibration.workspace import Workspace
from tests import tiny


@contextmanager
def second_block(folder, model_type, **config):
    job = plan_job(tiny.save_model(folder / "source", model_type, **config), None, Options(bits=4))
    reference = source_model(job, torch.device("cpu"))
    replay = Replay(reference, tiny.IDS.tolist(), Workspace(folder, reference.device), lambda _: None)
    present = in_layer(targets(job), 1)
    with torch.no_grad(), replay.intercepted(1, present) as interceptor:
        replay.run(1, 0, replay.inputs(1)[0])
        yield replay, interceptor, present, find_stages(replay, 1, interceptor, {t.name: t for t in present})


def short(name):
    return name.split(".")[-2]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt2", {}),
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}),
    ],
)
def test_transposed_fused_and_interleaved_weights_are_found(model_type, config, tmp_path):
    with second_block(tmp_path, model_type, **config) as (replay, interceptor, present, _):
        matmuls = {
            (name, matmul.expert): matmul for matmul in interceptor.matmuls.values() for name in matmul.rows
        }
        for target in (target for target in present if target.width):
            for expert, matrix in enumerate(target.read(slice(0, target.shape[0]), replay.reference.device)):
                matmul = matmuls[target.name, expert]
                assert torch.equal(matmul.exact[matmul.rows[target.name]], matrix.to(matmul.exact.dtype))


@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("granite", {"residual_multiplier": 0.25}, {"o_proj": 0.25, "down_proj": 0.25}),
        # Gemma normalizes each branch before it adds it.
        ("gemma2", {"head_dim": 32}, {}),
    ],
)
def test_stages_and_writers_to_the_residual_stream(model_type, config, expected, tmp_path):
    with second_block(tmp_path, model_type, **config) as (replay, interceptor, present, stages):
        assert [sorted(short(name) for group in stage.groups for name in group) for stage in stages] == [
            ["k_proj", "q_proj", "v_proj"],
            ["o_proj"],
            ["gate_proj", "up_proj"],
            ["down_proj"],
        ]
        writers = find_writers(replay, 1, interceptor, {target.name for target in present})
        found = {short(matmul.group[0]): gain for matmul, gain in writers.items()}
        assert found == pytest.approx(expected, rel=1e-3)
        assert (find_remainder(replay, 1, interceptor, writers) is None) == (not expected)


def test_what_a_block_adds_besides_its_writers_is_their_biases(tmp_path):
    with second_block(tmp_path, "gpt2") as (replay, interceptor, present, _):
        writers = find_writers(replay, 1, interceptor, {target.name for target in present})
        block = replay.reference.blocks[1]
        biases = block.attn.c_proj.bias + block.mlp.c_proj.bias
        assert torch.allclose(find_remainder(replay, 1, interceptor, writers), biases, atol=0.02)
