import json
import random

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from mlx_assay.adapters import tokens
from mlx_assay.adapters.data import Encoder
from mlx_assay.checkpoint.tokenizer import load_tokenizer

_random = random.Random(0)
WORDS = ["".join(_random.choices("abcdeé漢字🙂", k=_random.randint(1, 7))) for _ in range(200)]
TEXTS = {
    "prose": "".join(_random.choice(WORDS) + _random.choice(["  ", *"   \n", "<s>"]) for _ in range(3000)),
    "no whitespace": "".join(_random.choices(WORDS, k=3000)),
    "digits": "x" + "".join(_random.choices("0123456789", k=12_000)),
    "one letter": "b" + "a" * 12_000,
}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    model = Tokenizer(models.BPE())
    if request.param == "byte-level":
        split = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        model.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    else:
        model.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<s>", "</s>"], max_token_length=16)
    model.train_from_iterator([text[:2000] for text in TEXTS.values()], trainer)
    model.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model)


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("framed", [True, False])
def test_pieces_give_the_tokens_of_the_whole(tokenizer, kind, framed, monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE", 2501)
    found = tokens.token_ids(tokenizer, TEXTS[kind], add_special_tokens=framed)
    assert list(found) == tokenizer.encode(TEXTS[kind], add_special_tokens=framed)


@pytest.mark.parametrize("form", ["plain", "text", "messages", "completion"])
def test_no_form_of_data_is_tokenized_whole(source, form, tmp_path, monkeypatch):
    text, tokenizer, lengths = "ü漢" * 25_000, load_tokenizer(source), []
    rows = {
        "text": {"text": text},
        "messages": {"messages": [{"role": "user", "content": text}]},
        "completion": {"prompt": "a", "completion": text},
    }
    (path := tmp_path / "data").write_text(
        json.dumps(rows[form], ensure_ascii=False) if form in rows else text
    )
    encode = tokenizer._encode_plus

    def measured(text, **settings):
        lengths.append(len(text))
        return encode(text, **settings)

    monkeypatch.setattr(tokenizer, "_encode_plus", measured)
    monkeypatch.setattr(tokens, "_PIECE", 4000)
    examples = Encoder(tokenizer, 1024, False).read(path)
    assert len(examples[0].ids) == 1024 and max(lengths) < 6000
