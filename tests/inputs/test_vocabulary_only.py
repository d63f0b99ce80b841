"""A source with no tokenizer.json gives a folder with one, since Swift reads nothing else."""

import base64
import io
import json
import re

import pytest
import sentencepiece
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from mlx_assay.checkpoint.tokenizer import decoded_text
from mlx_assay.convert import convert
from mlx_assay.verify import verify
from tests import tiny

LINES = ["The ferry leaves at seven, unless fog closes the harbour.", "Tides turn twice a day."] * 5
UNSEEN = "Seven ferries turn at the harbour; naïve 🙂"


def with_vocabulary(source, kind):
    """Returns the ids that the vocabulary's own library gives."""
    (source / "tokenizer.json").unlink()
    if kind == "vocab.json":
        (trained := ByteLevelBPETokenizer()).train_from_iterator(LINES, 300, special_tokens=["<|endoftext|>"])
        trained.save_model(str(source))
        settings, ids = {"tokenizer_class": "GPT2Tokenizer"}, trained.encode(UNSEEN).ids
    elif kind == "tekken.json":
        pieces = [bytes([byte]) for byte in range(256)] + [b"er", b"en"]
        ranks = [{"rank": i, "token_bytes": base64.b64encode(p).decode()} for i, p in enumerate(pieces)]
        special = [
            {"rank": i, "token_str": t, "is_control": True} for i, t in enumerate(["<unk>", "<s>", "</s>"])
        ]
        sizes = {"default_vocab_size": 261, "default_num_special_tokens": 3, "pattern": r"\s?\S+|\s+"}
        (source / kind).write_text(json.dumps({"config": sizes, "vocab": ranks, "special_tokens": special}))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        ids = [3 + pieces.index(piece) for piece in re.findall(b"e[rn]|.", UNSEEN.encode())]
    else:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(LINES),
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            vocab_size=310,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
        (source / kind).write_bytes(model.getvalue())
        settings = {"tokenizer_class": "LlamaTokenizer"}
        ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(UNSEEN)
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    return ids


@pytest.mark.parametrize("kind", ["vocab.json", "tokenizer.model", "tekken.json"])
def test_the_new_file_gives_the_vocabularys_ids(source, tmp_path, kind):
    expected = with_vocabulary(source, kind)
    made = convert(source, tmp_path / "out")
    alone = Tokenizer.from_file(str(made.folder / "tokenizer.json"))
    assert alone.encode(UNSEEN, add_special_tokens=False).ids == expected
    assert {kind, "tokenizer.json"} <= made.files.keys() and not (source / "tokenizer.json").exists()
    assert kind != "tokenizer.model" or verify(made.folder).passed


@pytest.mark.parametrize("fault", ["own code", "other ids"])
def test_a_file_that_is_not_proved_is_left_out(source, tmp_path, monkeypatch, fault):
    with_vocabulary(source, "vocab.json")
    if fault == "own code":
        tiny.edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    else:
        encode = transformers.GPT2Tokenizer.encode
        monkeypatch.setattr(transformers.GPT2Tokenizer, "encode", lambda s, t, **k: encode(s, t.lower(), **k))
    result = tiny.run("convert", source, "--no-verify", "-o", tmp_path / "out")
    assert result.exit_code == 0 and "has no tokenizer.json" in result.stderr
    assert not (tmp_path / "out" / "tokenizer.json").exists()


def test_special_tokens_that_only_the_vocabulary_names_are_kept(source, tmp_path):
    with_vocabulary(source, "tokenizer.model")
    (source / "tokenizer_config.json").unlink()
    made = convert(source, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(made.folder).eos_token == "</s>"
    assert "tokenizer_config.json" in made.files


def test_a_tokenizer_written_in_python_decodes_past_its_last_token():
    assert decoded_text(transformers.ByT5Tokenizer(), [3 + ord("a"), 500]) == "a"
