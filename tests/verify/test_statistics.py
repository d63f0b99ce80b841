import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mlx_assay.metrics import interval
from mlx_assay.tasks.text import plain_texts
from mlx_assay.verify import compare, verify
from tests import tiny


def test_the_figures_equal_those_from_transformers_and_stock_mlx_lm(shop, tmp_path):
    source, folder = shop.source("qwen2"), shop.sound("qwen2", 4)
    (file := tmp_path / "text.txt").write_text(text := "\n".join(plain_texts().values()), encoding="utf-8")
    report = verify(folder, text=file, output=tmp_path)

    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(text)["input_ids"]
    windows = np.array([ids[start : start + 512] for start in np.arange(8) * (len(ids) // 8)])
    logits = tiny.torch_logits(source, windows), tiny.stock_logits(folder, windows)
    p, q = (torch.tensor(values).log_softmax(-1) for values in logits)
    kl = (p.exp() * (p - q)).sum(-1)
    following = torch.tensor(windows)[:, 1:, None]
    expected = {
        "kl": kl.mean(),
        "kl_median": kl.quantile(0.5),
        "kl_p99": kl.quantile(0.99),
        "kl_max": kl.max(),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean(),
        "top5": (q.topk(5).indices == p.argmax(-1, keepdim=True)).any(-1).float().mean(),
        "ppl": (-q[:, :-1].gather(2, following).mean()).exp(),
        "reference_ppl": (-p[:, :-1].gather(2, following).mean()).exp(),
    }
    loss = report.quantization
    assert {name: getattr(loss, name) for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, rel=1e-3
    )
    assert loss.by_position[1].kl == pytest.approx(kl[:, 64:128].mean().item(), rel=1e-3)
    assert sum(loss.histogram.values()) == loss.tokens == 4096
    assert loss.worst[0].position == kl.argmax() % 512

    [greedy] = report.greedy
    model, prompt = AutoModelForCausalLM.from_pretrained(source), torch.tensor(windows[:1, :12])
    theirs = model.generate(prompt, do_sample=False, max_new_tokens=greedy.tokens, eos_token_id=None).numpy()
    departs = np.flatnonzero(tiny.stock_logits(folder, theirs)[0, 11:-1].argmax(-1) != theirs[0, 12:])
    assert greedy.departs_at == next(iter(departs), None)


def test_the_interval_covers_the_true_mean_about_as_often_as_it_says():
    means = np.random.default_rng(0).gamma(4, 0.25, (200, 24))
    intervals = [interval([(64, mean) for mean in run]) for run in means]
    assert 0.88 < np.mean([low < 1 < high for low, high in intervals]) < 0.99


def test_compare_marks_the_best_and_pairs_the_intervals(shop, tmp_path):
    from mlx_assay.convert.api import convert

    wasteful = convert(
        shop.source("llama"), tmp_path / "wasteful", bits=8, rules=["*embed_tokens=2", "*layers.0.*=2"]
    ).folder
    again = convert(shop.source("llama"), tmp_path / "llama-4", bits=4).folder
    folders = [shop.sound("llama"), wasteful, shop.sound("llama", 4), again, shop.sound("llama", 2)]
    result = compare(folders, output=tmp_path / "compare.html")
    assert [(row.name, row.best) for row in result.folders] == [
        *(("llama-2", True), ("llama-4", True), ("llama-4 (4)", True)),
        *(("wasteful", False), ("llama-float", True)),
    ]
    assert [(pair.closer, pair.further) for pair in result.pairs if not pair.real] == [
        ("llama-4", "llama-4 (4)")
    ]
    assert (tmp_path / "compare.html").read_text().count("<svg") == 1
    assert not (wasteful / "parity.json").exists()


def test_compare_reuses_a_report_only_while_it_holds(shop, tmp_path, capsys):
    folder = shutil.copytree(shop.sound("llama", 4), tmp_path / "out")
    kl = verify(folder).quantization.kl
    capsys.readouterr()
    assert compare([folder]).folders[0].kl == kl
    assert "Running" not in capsys.readouterr().err
    tiny.edit_json(folder / "config.json", rope_theta=500.0)
    assert not compare([folder]).folders[0].conversion_passed
