"""Embedding models, rerankers and Whisper, from their sources to their cards.

They share one file, so that one process imports sentence-transformers and starts each stock runtime.
"""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.publish import publish
from mlx_assay.runtimes import mlx_whisper
from mlx_assay.tasks.retrieval import compare_scores, compare_vectors
from mlx_assay.tasks.speech import word_errors
from mlx_assay.verify import compare, verify
from mlx_assay.verify.report.consistency import contradiction
from tests import tiny
from tests.tasks import made
from tests.tasks.made import TEXTS, WIDTH

LINEAR = {"bias": False, "activation_function": torch.nn.Identity()}
GEMMAS_DENSE = [
    LINEAR | {"in_features": WIDTH, "out_features": 4 * WIDTH},
    LINEAR | {"in_features": 4 * WIDTH, "out_features": WIDTH},
]
EMBEDDERS = {
    "xlm-roberta": {"normalizes": False},
    "modernbert": {"pooling": "max"},
    "qwen3": {"pooling": "lasttoken"},
    "gemma3_text": {"dense": GEMMAS_DENSE},
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "notes.txt"
    path.write_text("\ufeff" + "\r\n".join([*TEXTS, "Ripe pears", "7 of 9", "Why not?"]), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A source with every step, and its float folder."""
    root = tmp_path_factory.mktemp("bert")
    source = made.save_embedder(root / "source", "bert", "cls", [{"in_features": WIDTH, "out_features": 32}])
    return source, convert(source, root / "out").folder


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    root = tmp_path_factory.mktemp("whisper")
    source = made.save_whisper(root / "source")
    return source, convert(source, root / "out").folder, made.save_speech(root / "Speech.WAV", 3)


def card_of(folder, **flags):
    report = verify(folder, **flags)
    assert (report.passed, report.grade, contradiction(report)) == (True, "excellent", None), report.verdict
    return publish(folder, "someone/model", dry_run=True)


def assert_embeds_as(source, folder, card):
    model, names = SentenceTransformer(str(source), device="cpu"), made.run_card(card, folder)
    assert made.close(names["embed"](TEXTS, names["QUERY"]), model.encode_query(TEXTS))
    assert made.close(names["embed"](TEXTS, names["DOCUMENT"]), model.encode_document(TEXTS))


def test_berts_card_gives_sentence_transformers_vectors_and_its_files_are_published(bert):
    source, folder = bert
    publication = card_of(folder)
    assert_embeds_as(source, folder, publication.card)
    assert {"modules.json", "1_Pooling/config.json", "2_Dense/config.json"} <= publication.files.keys()
    assert "pipeline_tag: sentence-similarity" in publication.card
    assert "| Of the ten nearest neighbours, kept | 100.0% |" in publication.card
    flags = json.loads((folder / "1_Pooling/config.json").read_text())
    assert (flags["word_embedding_dimension"], flags["pooling_mode_cls_token"]) == (WIDTH, True)


@pytest.mark.parametrize("family", EMBEDDERS)
def test_an_embedding_models_card_gives_sentence_transformers_vectors(family, text, tmp_path):
    source = made.save_embedder(tmp_path / "source", family, **EMBEDDERS[family])
    folder = convert(source, tmp_path / "out").folder
    assert_embeds_as(source, folder, card_of(folder, text=text).card)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert", "qwen3"])
def test_a_rerankers_card_gives_the_cross_encoders_scores(family, text, tmp_path):
    source = made.save_reranker(tmp_path / "source", family)
    folder = convert(source, tmp_path / "out").folder
    rerank = made.run_card(card_of(folder, text=text).card, folder)["rerank"]
    wanted = CrossEncoder(str(source), device="cpu").predict([("Which?", each) for each in TEXTS])
    assert made.close(rerank("Which?", TEXTS), wanted)


def test_qwens_first_rerankers_get_the_prompt_of_mlx_vlms_server(text, tmp_path):
    from mlx_vlm.server import reranking

    source = made.save_reranker(tmp_path / "source", "qwen3", templated=False)
    folder = convert(source, tmp_path / "out").folder
    names = made.run_card(card_of(folder, text=text).card, folder)
    prompt = (
        f"{reranking.TEXT_PREFIX}<Instruct>: Find\n<Query>: Which?\n<Document>: This.{reranking.TEXT_SUFFIX}"
    )
    tokenizer = names["tokenizer"]
    logits = tiny.torch_logits(source, [tokenizer.encode(prompt, add_special_tokens=False)])[0, -1]
    yes, no = logits[tokenizer.convert_tokens_to_ids(["yes", "no"])]
    assert np.allclose(names["logits"]("Which?", ["This."], "Find"), yes - no, atol=1e-4)


def shifted(weights):
    name = "embeddings.position_embeddings.weight"
    weights[name] = mx.roll(weights[name], 1, 0)


def lose_pooling(folder):
    shutil.rmtree(folder / "1_Pooling")


POOLING, SETTINGS = "1_Pooling/config.json", "config_sentence_transformers.json"
FAULTS = {
    "The pooling is mean": lambda out: tiny.edit_json(out / POOLING, pooling_mode="mean"),
    "pooling file 1_Pooling/config.json is lost": lose_pooling,
    "Dense module 2_Dense is lost": lambda out: made.edit_weights(out, lambda w: w.pop("dense.0.weight")),
    "The Dense module 2_Dense is lost.": lambda out: made.without_step(out, "Dense"),
    "document prompt 'D: ' is lost": lambda out: (out / SETTINGS).unlink(),
    "normalization of the vectors is lost": lambda out: made.without_step(out, "Normalize"),
    "truncation": lambda out: tiny.edit_json(out / "sentence_bert_config.json", max_seq_length=20),
    "hidden_act": lambda out: tiny.edit_json(out / "config.json", hidden_act="gelu_new"),
    "positions shifted by 1": lambda out: made.edit_weights(out, shifted),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_in_an_embedding_model_fails_and_is_named(words, bert, text, tmp_path):
    source, folder = bert[0], shutil.copytree(bert[1], tmp_path / "out")
    FAULTS[words](folder)
    report = verify(folder, source=source, text=text)
    assert not report.conversion.passed
    assert words in report.verdict


def test_another_tools_folder_with_dense_modules_in_their_own_folders_passes(bert, text, tmp_path):
    source, folder = bert[0], shutil.copytree(bert[0], tmp_path / "theirs")
    made.edit_weights(
        folder, lambda weights: weights.update({k: v.astype(mx.float16) for k, v in weights.items()})
    )
    report = verify(folder, source=source, text=text)
    assert report.passed, report.verdict
    assert "2_Dense/model.safetensors" in report.files


def test_calibration_and_a_budget_beat_rounding_and_advice_is_measured(bert, text, tmp_path):
    source, calibration = bert[0], tmp_path / "calibration.txt"
    calibration.write_text(" ".join(f"Item {n} costs {n * n} pence, they say." for n in range(60)))
    plain = convert(source, tmp_path / "plain", bits=2).folder
    better = convert(source, tmp_path / "better", bpw=9, effort="normal", calibration=calibration).folder
    report = verify(plain, text=text, max_kl=0.001)
    assert "cosine distance" in report.verdict
    assert not report.passed
    advised = convert(source, tmp_path / "advised", bits=int(report.advice[-1].flags[1])).folder
    assert verify(advised, text=text).as_run.kl == pytest.approx(report.advice[-1].kl, rel=0.05)
    comparison = compare([plain, better], text=text, output=tmp_path / "compare.html")
    assert comparison.measure == "cosine distance"
    assert all(row.conversion_passed for row in comparison.folders)
    assert comparison.folders[1].kl < comparison.folders[0].kl / 2


def test_whisper_passes_in_a_folder_that_both_runtimes_read(whisper):
    _, folder, audio = whisper
    publication = card_of(folder, audio=audio)
    assert "pipeline_tag: automatic-speech-recognition" in publication.card
    assert "| Error of a word's time, mean, in seconds | 0.000 |" in publication.card
    assert not list(mlx_whisper.obstacles(open_checkpoint(folder)))
    assert mx.load(str(folder / "weights.safetensors"))["alignment_heads"].tolist() == made.HEADS


def transposed(weights):
    weights["encoder.conv2.weight"] = weights["encoder.conv2.weight"].swapaxes(0, 2)


def pytorchs_layout(weights):
    weights["encoder.conv1.weight"] = weights["encoder.conv1.weight"].swapaxes(1, 2)


GENERATION, WEIGHTS = "generation_config.json", "weights.safetensors"
SPEECH_FAULTS = {
    f"heads in {GENERATION} are lost": lambda out: tiny.edit_json(out / GENERATION, drop=["alignment_heads"]),
    f"heads in {WEIGHTS} are lost": lambda out: made.edit_weights(
        out, lambda w: w.pop("alignment_heads"), WEIGHTS
    ),
    "suppressed tokens": lambda out: tiny.edit_json(out / GENERATION, suppress_tokens=[]),
    "conv2.weight is transposed": lambda out: made.edit_weights(out, transposed, WEIGHTS),
    "conv1.weight is transposed": lambda out: made.edit_weights(out, pytorchs_layout, WEIGHTS),
}


@pytest.mark.parametrize("words", SPEECH_FAULTS)
def test_a_fault_in_whisper_fails_and_is_named(words, whisper, tmp_path):
    source, folder = whisper[0], shutil.copytree(whisper[1], tmp_path / "out")
    SPEECH_FAULTS[words](folder)
    report = verify(folder, source=source, audio=whisper[2])
    assert not report.conversion.passed
    assert words in report.verdict


def test_whisper_is_calibrated_on_a_recording_and_transcribes(whisper, tmp_path):
    source, _, audio = whisper
    plain = convert(source, tmp_path / "plain", bits=4).folder
    folder = convert(source, tmp_path / "out", bpw=6, effort="normal", calibration=audio).folder
    report = verify(folder, audio=audio)
    assert (report.passed, report.conversion.weights) == (True, "calibrated"), report.verdict
    assert report.as_run.kl < verify(plain, audio=audio).as_run.kl
    assert "Speech.WAV" not in publish(folder, "someone/model", dry_run=True).card


def test_flags_of_another_task_are_refused_with_the_cause(bert, whisper, text, tmp_path):
    (_, embedder), (_, speech, audio), out = bert, whisper, tmp_path / "out"
    refusals = {
        "embedding model, which holds no conversation": ("verify", embedder, "--behaviour"),
        "embedding model, which takes no sound": ("verify", embedder, "--audio", audio),
        "speech model, which takes no text": ("verify", speech, "--text", text),
        "mlx-audio cannot read": ("verify", speech, "--audio", text),
        "Only Whisper takes --audio": ("generate", embedder, "--audio", audio),
        "takes no --beams": ("generate", speech, "--audio", audio, "--beams", 2),
        "is for speech, and has no KV cache": ("kv", "profile", speech),
        "is for embedding, and runs on one machine": ("split", embedder, "--parts", 2, "-o", out),
        "only in affine mode": ("convert", speech, "--mode", "mxfp4", "-o", out),
        "Dense modules only as floats": ("convert", embedder, "--rule", "dense=8", "-o", out),
        "Give --audio FILE": ("generate", speech, "--prompt", "Hello"),
    }
    for words, arguments in refusals.items():
        result = tiny.run(*arguments)
        assert (result.exit_code, words in result.output) == (2, True), result.output


def test_a_missing_extra_is_refused_with_its_command_before_anything_is_written(bert, tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_assay.tasks.task.find_spec", lambda _: None)
    assert "pip install '.[retrieval]'" in tiny.run("convert", bert[0], "-o", tmp_path / "out").output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("auto", "model_type", "words"),
    [
        (transformers.AutoModelForSequenceClassification, "bert", "a classifier with 2 labels"),
        (transformers.AutoModelForMaskedLM, "bert", "a masked language model"),
    ],
)
def test_another_kind_is_refused_as_that_kind(auto, model_type, words, tmp_path):
    source = made.save_network(tmp_path / "source", auto, model_type)
    with pytest.raises(InputError, match=words):
        convert(source, tmp_path / "out")


def test_another_speech_model_is_refused_as_that_kind(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}')
    mx.save_safetensors(
        str(tmp_path / "model.safetensors"), {"lm_head.weight": mx.ones((4, 4))}, {"format": "pt"}
    )
    with pytest.raises(InputError, match="a speech or audio model"):
        convert(tmp_path, tmp_path / "out")


def test_the_measures_give_figures_that_can_be_worked_out():
    turned = compare_vectors([np.array([[1, 0], [3, 4], [0, -1]])], [np.array([[2, 0], [0, 1], [0, -1]])])
    assert turned.losses == pytest.approx([0, 0.2, 0])
    swapped = compare_scores([np.array([0.0, 2, 1])], [np.array([0.0, 1, 2])])
    assert swapped.figures["ranking_agreement"] == pytest.approx(2 / 3)
    assert (swapped.losses.mean(), swapped.ranks[0]) == (pytest.approx(1), 1)
    assert word_errors("The cat, sat down here", "the dog sat here.") == (2, 4)
    assert word_errors("你好吗", "你好") == (1, 2)
