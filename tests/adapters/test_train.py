import json
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.adapters import train
from mlx_assay.adapters.data import Encoder, Example, batch_at, padded, read_splits
from mlx_assay.adapters.mlx_layout import apply_adapter
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.verify import read_report
from tests import tiny
from tests.adapters import made
from tests.models.vision.made import save_phi3_v

QUICK = ("--steps", 10, "--batch-size", 2, "--learning-rate", 5e-3, "--max-length", 64)

TOWER = {"hidden_size": 1024, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 16}


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    rows = [chat(f"Count to {n}", "one two three") for n in range(20)]
    return jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", rows)


@pytest.fixture(scope="module")
def encoder(source):
    return Encoder(load_tokenizer(source), 64, mask_prompt=False)


def test_training_a_quantized_model_lowers_the_loss_that_stock_mlx_lm_sees(
    quantized, chats, encoder, tmp_path
):
    from mlx_lm import load

    result = tiny.run("adapter", "train", quantized, "--data", chats, "-o", tmp_path / "a", *QUICK, "--json")
    validation = json.loads(result.stdout)["validation"]
    assert validation[-1][1] < 0.8 * validation[0][1]
    assert (tmp_path / "a" / "loss.png").read_bytes().startswith(b"\x89PNG")

    model, _ = load(quantized, adapter_path=tmp_path / "a")
    losses = []
    for example in read_splits(chats, None, encoder)[1]:
        logits = model(mx.array([example.ids[:-1]]))[0]
        losses += (
            mx.logsumexp(logits, -1) - logits[mx.arange(len(logits)), mx.array(example.ids[1:])]
        ).tolist()
    assert np.mean(losses) == pytest.approx(validation[-1][1], abs=1e-3)


def test_a_stopped_run_resumes_to_the_same_bytes(floats, chats, tmp_path, monkeypatch):
    def run(name):
        return tiny.run("adapter", "train", floats, "--data", chats, "-o", tmp_path / name, *QUICK)

    def stop_at_step_6(examples, step, *rest):
        if step == 6:
            raise KeyboardInterrupt
        return batch_at(examples, step, *rest)

    run("whole")
    with monkeypatch.context() as patch:
        patch.setattr(train, "batch_at", stop_at_step_6)
        assert run("stopped").exit_code != 0
    assert not (tmp_path / "stopped").exists()
    assert "Going on from step 6" in run("stopped").stderr
    for name in ("adapters.safetensors", "training.json"):
        assert (tmp_path / "stopped" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert "up to date" in run("stopped").stderr


def test_layers_and_targets_choose_the_modules(floats, chats, tmp_path):
    flags = ("--data", chats, "-o", tmp_path / "a", "--steps", 1, "--layers", 1)
    refused = tiny.run("adapter", "train", floats, *flags, "--target", "qkv")
    assert refused.exit_code == 2 and "q_proj" in refused.stderr and not list(tmp_path.iterdir())
    tiny.run("adapter", "train", floats, *flags, "--target", "v_proj")
    names = set(mx.load(str(tmp_path / "a" / "adapters.safetensors")))
    assert names == {f"model.layers.1.self_attn.v_proj.lora_{part}" for part in "ab"}
    assert np.abs(made.mlx_lm_logits(tmp_path / "a", floats) - tiny.stock_logits(floats)).max() > 1e-4


@pytest.mark.parametrize(
    "flags", [("--steps", 0), ("--learning-rate", "nan"), ("--max-length", 1), ("--seed", -1)]
)
def test_a_bad_setting_is_refused(floats, chats, tmp_path, flags):
    result = tiny.run("adapter", "train", floats, "--data", chats, "-o", tmp_path / "a", *flags)
    assert result.exit_code == 2 and flags[0] in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "open', "not valid JSON"),
        ('{"text": "\\ud800"}', "half of a character"),
        ("[" * 100_000, "nested past the limit"),
        ('{"txt": "a"}', "no text"),
        ('{"text": 3}', "no text"),
        ('{"messages": []}', "no text"),
        ('{"messages": [{"role": "human", "content": "a"}]}', "message 1"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "message 1"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "assistant's reply"),
        (json.dumps(chat("long " * 20, "a")), "--max-length"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(encoder, tmp_path, line, message):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(InputError, match=f"Line 3 of .*{message}"):
        encoder._replace(mask_prompt=True).read(tmp_path / "data.jsonl")


def test_jsonl_reads_the_same_however_it_was_saved(encoder, tmp_path):
    clean = jsonl(
        tmp_path / "clean.jsonl", [{"text": "α\u2028β"}, chat("a", "b"), {"prompt": "a", "completion": "b"}]
    )
    saved = tmp_path / "SAVED.TXT"
    saved.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b" \r\n\r\n"))
    text, first, second = encoder.read(clean)
    assert encoder.read(saved) == [text, first, second] and first == second
    assert encoder.tokenizer.decode(text.ids) == "α\u2028β</s>"


def test_a_masked_prompt_leaves_the_reply_and_no_padding(encoder, tmp_path):
    rows = [chat("Hi", "Hello"), chat("A longer question", "Yes")]
    ids, spans = padded(encoder._replace(mask_prompt=True).read(jsonl(tmp_path / "a.jsonl", rows)))
    learnt = [
        encoder.tokenizer.decode(row[first : last + 1]) for row, (first, last) in zip(ids, spans, strict=True)
    ]
    assert learnt == ["Hello</s>", "Yes</s>"]


def test_long_text_is_learnt_once(encoder, tmp_path):
    (tmp_path / "book.txt").write_text("abcdefg " * 30)
    learnt = [token for example in encoder.read(tmp_path / "book.txt") for token in example.ids[1:]]
    assert encoder.tokenizer.decode(learnt) == ("abcdefg " * 30)[1:] + "</s>"


def test_no_example_is_on_both_sides(encoder, tmp_path):
    jsonl(tmp_path / "train.jsonl", [{"text": f"row {n % 20}"} for n in range(60)])
    examples, held_out = read_splits(tmp_path, None, encoder)
    assert (len(examples), len(held_out)) == (54, 2) and not set(examples) & set(held_out)
    jsonl(tmp_path / "valid.jsonl", [{"text": "own"}])
    assert list(map(len, read_splits(tmp_path, None, encoder))) == [60, 1]


def test_each_epoch_sees_every_example():
    examples = [Example((n, n), 1) for n in range(10)]
    seen = [example for step in range(5) for example in batch_at(examples, step, 4, seed=0)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == examples and seen[:10] != seen[10:]


def test_phi3_visions_language_side_trains_and_stock_mlx_vlm_loads_the_adapter(chats, tmp_path, monkeypatch):
    from mlx_vlm.models.phi3_v import VisionModel
    from mlx_vlm.trainer.peft.utils import apply_lora_layers
    from mlx_vlm.utils import load_model as load_vlm

    # mlx-vlm has the tower's sizes as constants.
    sizes = SimpleNamespace(**vars(VisionModel.CLIP_VIT_LARGE_PATCH14_336_CONFIG) | TOWER)
    monkeypatch.setattr(VisionModel, "CLIP_VIT_LARGE_PATCH14_336_CONFIG", sizes)
    folder = convert(save_phi3_v(tmp_path / "source", tower=TOWER, crops=1), tmp_path / "phi", bits=4).folder
    result = tiny.run("adapter", "train", folder, "--data", chats, "-o", tmp_path / "a", *QUICK, "--json")
    validation = json.loads(result.stdout)["validation"]
    assert validation[-1][1] < 0.8 * validation[0][1]
    assert not [name for name in mx.load(str(tmp_path / "a" / "adapters.safetensors")) if "vision" in name]

    ours, ids = load_model(folder), mx.array(tiny.IDS)
    plain = ours(ids)
    apply_adapter(ours, tmp_path / "a")
    stock = apply_lora_layers(load_vlm(folder), tmp_path / "a")
    assert mx.abs(stock(ids).logits - ours(ids)).max() < 1e-3 < 0.1 < mx.abs(plain - ours(ids)).max()
    merged = tiny.run("adapter", "merge", folder, tmp_path / "a", "-d", "-o", tmp_path / "m")
    # Stock mlx-vlm is wrong on this family's images, so the folder is right and still does not pass.
    assert (merged.exit_code, read_report(tmp_path / "m").conversion.passed) == (1, True), merged.stderr
    assert mx.abs(load_model(tmp_path / "m")(ids) - ours(ids)).max() < 1e-3
