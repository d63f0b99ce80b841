"""Everything that is not a weight is compared whole. These call the checks alone, with no forward pass."""

import codecs
import json
import shutil

import pytest
import transformers
from tokenizers import normalizers, pre_tokenizers

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.templates import turn_end
from mlx_assay.convert import convert
from mlx_assay.verify import api, verify
from mlx_assay.verify.checks import config, settings, tokenizer
from mlx_assay.verify.context import Context
from mlx_assay.verify.harness.probes import ProbeOptions
from mlx_assay.verify.report.schema import VerifySettings
from tests import tiny
from tests.models.vision import made

TEMPLATE = (
    "{% if tools %}<|system|>{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}"
    "{% for call in m.tool_calls %}[{{ call.function.name }}]{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% if enable_thinking %}<think>{% endif %}{% endif %}"
    "{% if season == 'winter' %}Snow.{% endif %}"
)
ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
GONE = object()


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """The source and the folder of each kind of model."""
    root = tmp_path_factory.mktemp("files")
    source = tiny.save_model(root / "llama", num_hidden_layers=1)
    loaded = transformers.AutoTokenizer.from_pretrained(source, chat_template=TEMPLATE)
    loaded.chat_template = {"default": TEMPLATE, "rag": "{{ documents }}"}
    loaded.backend_tokenizer.normalizer = normalizers.NFKC()
    loaded.save_pretrained(source)
    tiny.edit_json(source / "generation_config.json", eos_token_id=[1, 5], temperature=0.7)
    (source / "LICENSE").write_text("MIT")
    tiny.save_model(root / "dynamic", num_hidden_layers=1, rope_parameters=dict(ROPE))
    tiny.save_model(root / "gemma2", "gemma2", sliding_window=1500, head_dim=32)
    made.save_llava(root / "llava")
    kinds = ("llama", "dynamic", "gemma2", "llava")
    return {kind: (root / kind, convert(root / kind, root / f"{kind}-mlx").folder) for kind in kinds}


@pytest.fixture
def judge(sound, tmp_path):
    def judged(kind, file, change):
        source, folder = sound[kind]
        path = shutil.copytree(folder, tmp_path / "folder") / file
        if change is GONE:
            path.unlink()
        elif isinstance(change, dict):
            path.write_text(json.dumps(edited(json.loads(path.read_text()) if path.exists() else {}, change)))
        else:
            path.write_bytes(change(path.read_bytes() if path.exists() else b""))
        return findings(tmp_path / "folder", source)

    return judged


def edited(content, changes):
    for path, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        section = content
        for key in parents:
            section = section[key]
        if value is GONE:
            del section[last]
        else:
            section[last] = value
    return content


def findings(folder, source):
    """Those that are not passes, with failures first."""
    with api.paired(open_checkpoint(folder), source, None) as pair:
        context = Context(pair, None, ProbeOptions(), VerifySettings())
        found = [each for module in (settings, tokenizer, config) for each in module.check(context)]
    return sorted((each for each in found if each.status != "passed"), key=lambda each: each.status)


def swap(old, new):
    def change(content):
        assert old.encode() in content
        return content.replace(old.encode(), new.encode())

    return change


CONFIG, GENERATION, JINJA = "config.json", "generation_config.json", "chat_template.jinja"
PIPELINE, SETTINGS, PROCESSOR = "tokenizer.json", "tokenizer_config.json", "processor_config.json"
CUT = {"direction": "Right", "max_length": 512, "strategy": "LongestFirst", "stride": 0}
FAILURES = [
    ("llama", CONFIG, {"rope_traditional": True}, "config", "rope_traditional is true"),
    ("llama", CONFIG, {"rope_parameters.rope_theta": 2e4}, "config", "rope_parameters.rope_theta"),
    ("llama", CONFIG, {"max_position_embeddings": 4096}, "config", "4096 and should be 2048"),
    ("llama", CONFIG, {"quantize_activations": True, "note": 1}, "config", "be absent. mlx-lm's loader"),
    ("llama", CONFIG, {"hidden_act": "relu"}, "config", "hidden_act"),
    ("llama", CONFIG, lambda old: codecs.BOM_UTF8 + old, "config", "byte order mark"),
    ("dynamic", CONFIG, {"rope_scaling": GONE}, "config", "rope_scaling is absent"),
    ("dynamic", CONFIG, {"rope_parameters.factor": 3.0}, "config", "factor is 3.0"),
    ("dynamic", CONFIG, {"max_position_embeddings": 1024}, "config", "long prompts"),
    ("gemma2", CONFIG, {"sliding_window": 1501}, "config", "sliding_window"),
    ("gemma2", CONFIG, {"layer_types.0": "full_attention"}, "config", "layer_types"),
    ("llava", CONFIG, {"text_config.rms_norm_eps": 1e-9}, "config", "text_config.rms_norm_eps"),
    ("llama", GENERATION, {"eos_token_id": 1}, "stop", "are [1], and should be [1, 5]"),
    ("llama", GENERATION, {"eos_token_id": [1, 5, 4]}, "stop", "[1, 4, 5]"),
    ("llama", GENERATION, {"eos_token_id": "5"}, "stop", "not an id"),
    ("llama", GENERATION, lambda old: old[:-9], "generation", "generation_config.json"),
    ("llava", GENERATION, {"temperature": 1.5}, "generation", "mlx-vlm"),
    ("llama", PIPELINE, {"normalizer": None}, "tokenizer", "normalizer"),
    ("llama", PIPELINE, {"decoder": None}, "tokenizer", "decoder"),
    ("llama", PIPELINE, {"pre_tokenizer.use_regex": False}, "tokenizer", "use_regex"),
    ("llama", PIPELINE, {"model.ignore_merges": True}, "tokenizer", "ignore_merges"),
    ("llama", PIPELINE, {"model.vocab.zz": 300}, "tokenizer", "zz"),
    ("llama", PIPELINE, {"added_tokens.4.rstrip": True}, "tokenizer", "rstrip"),
    ("llama", PIPELINE, {"added_tokens.4.id": 310}, "tokenizer", "added tokens"),
    ("llama", PIPELINE, {"truncation": CUT}, "tokenizer", "truncation"),
    ("llama", PIPELINE, {"post_processor.type": "Other"}, "tokenizer", "Swift"),
    ("llama", PIPELINE, {"model": 3}, "tokenizer", "damaged"),
    ("llama", PIPELINE, GONE, "tokenizer", "missing"),
    ("llama", SETTINGS, {"bos_token": "<pad>"}, "tokenizer", "bos_token"),
    ("llama", SETTINGS, {"add_bos_token": True}, "tokenizer", "add_bos_token"),
    ("llama", SETTINGS, {"clean_up_tokenization_spaces": True}, "tokenizer", "clean_up"),
    ("llama", SETTINGS, {"tool_parser_type": "json_tools"}, "tokenizer", "tool_parser_type"),
    ("llama", SETTINGS, {"chat_template": "{{ messages }}"}, "template", SETTINGS),
    ("llama", "special_tokens_map.json", {"eos_token": "<pad>"}, "tokenizer", "eos_token"),
    ("llama", JINJA, swap(" | trim", ""), "template", "awkward whitespace"),
    ("llama", JINJA, swap("tools | tojson", "tools"), "template", "for tools"),
    ("llama", JINJA, swap(".name", ""), "template", "a tool call"),
    ("llama", JINJA, swap("<think>", ""), "template", "thinking on"),
    ("llama", JINJA, swap("in messages", "in messages[-9:]"), "template", "many turns"),
    ("llama", JINJA, swap("Snow", "Rain"), "template", "No sample chat"),
    ("llama", JINJA, swap("for m in", "for tools in"), "template", "chat template"),
    ("llama", JINJA, swap("{% endfor %}</s>", ""), "template", "does not compile"),
    ("llama", JINJA, GONE, "template", "missing"),
    ("llama", "additional_chat_templates/rag.jinja", swap("documents", "tools"), "template", "'rag'"),
    ("llama", "additional_chat_templates/rag.jinja", GONE, "template", "'rag'"),
    ("llava", "chat_template.json", {"chat_template": "{{ messages }}"}, "template", "chat_template.json"),
    ("llava", PROCESSOR, {"image_processor.image_mean.1": 0.1}, "processor", "image_mean"),
    ("llava", PROCESSOR, {"image_processor.crop_size": GONE}, "processor", "crop_size"),
    ("llava", PROCESSOR, {"patch_size": GONE}, "processor", "patch_size"),
    ("llava", PROCESSOR, GONE, "processor", "missing"),
]
WARNINGS = [
    ("llama", CONFIG, {"max_position_embeddings": 512}, "context length"),
    ("llama", CONFIG, {"favourite_colour": "red"}, "favourite_colour"),
    ("llama", CONFIG, {"pad_token_id": 0}, "pad_token_id"),
    ("llama", CONFIG, {"eos_token_id": 5, "bos_token_id": 3}, "bos_token_id"),
    ("llama", GENERATION, {"temperature": GONE}, "temperature is absent"),
    ("llama", SETTINGS, {"model_max_length": 77}, "model_max_length"),
    ("llama", "vocab.json", {"a": 1}, "vocab.json was added"),
    ("llama", "extra.py", lambda _: b"print()", "code"),
    ("llama", "LICENSE", lambda _: b"Mine.", "differs"),
]
HARMLESS = [
    ("llama", CONFIG, {"transformers_version": "4.0.0", "use_cache": False, "attention_dropout": 0.1}),
    ("llama", CONFIG, {"rope_traditional": False, "head_dim": GONE, "mlp_bias": GONE, "rope_scaling": None}),
    ("llama", CONFIG, {"rope_parameters": GONE}),
    ("dynamic", CONFIG, {"rope_parameters": GONE, "rope_scaling.type": GONE}),
    ("llama", GENERATION, {"top_p": 1.0, "eos_token_id": [5, 1], "transformers_version": "4.0.0"}),
    ("llama", PIPELINE, {"decoder.trim_offsets": False, "model.end_of_word_suffix": ""}),
    ("llama", SETTINGS, {"add_bos_token": False, "chat_template": TEMPLATE}),
    ("llama", "special_tokens_map.json", {"eos_token": "</s>"}),
    ("llama", JINJA, swap("<|assistant|>", "<|assis{# A comment. #}{{- 'tant' -}}  |>")),
    ("llama", JINJA, swap("call in m.tool_calls %}[{{ call.", "c in m['tool_calls'] %}[{{ c.")),
    ("llava", PROCESSOR, {"image_processor.do_normalize": GONE}),
]


@pytest.mark.parametrize(("model", "file", "change", "kind", "words"), FAILURES)
def test_a_difference_that_acts_fails(judge, model, file, change, kind, words):
    first = judge(model, file, change)[0]
    assert (first.status, first.kind) == ("failed", kind), first
    assert words in first.cause


@pytest.mark.parametrize(("model", "file", "change", "words"), WARNINGS)
def test_a_difference_that_no_stock_runtime_reads_is_a_warning(judge, model, file, change, words):
    first = judge(model, file, change)[0]
    assert first.status == "warning", first
    assert words in first.cause


@pytest.mark.parametrize(("model", "file", "change"), HARMLESS)
def test_another_spelling_is_no_finding(judge, model, file, change):
    assert judge(model, file, change) == []


def test_equal_files_are_not_loaded_again(sound, monkeypatch):
    monkeypatch.setattr(tokenizer, "load_tokenizer", None)
    monkeypatch.setattr(config, "read", None)
    assert [findings(folder, source) for source, folder in sound.values()] == [[]] * len(sound)


def test_a_tokenizer_that_mlx_lm_saved_again_passes(sound, tmp_path):
    from mlx_lm.convert import convert as stock_convert

    source = shutil.copytree(sound["llama"][0], tmp_path / "source")
    for name in ("LICENSE", "additional_chat_templates/rag.jinja", JINJA):
        (source / name).unlink()
    # This class builds a pipeline of its own, and this template makes mlx-lm name a tool parser.
    template = TEMPLATE + "{# <tool_call> tool_call.name #}"
    tiny.edit_json(source / SETTINGS, tokenizer_class="GPT2Tokenizer", chat_template=template)
    stock_convert(str(source), str(tmp_path / "out"))
    assert "tool_parser_type" in (tmp_path / "out" / SETTINGS).read_text()
    [found] = findings(tmp_path / "out", source)
    assert (found.status, "normalizer that transformers builds" in found.cause) == ("warning", True)
    digits = json.loads(pre_tokenizers.Digits().__getstate__())
    tiny.edit_json(tmp_path / "out" / PIPELINE, pre_tokenizer=digits)
    assert "Swift reads as it stands" in findings(tmp_path / "out", source)[0].cause


def test_the_sources_own_template_must_compile(sound, tmp_path):
    source = shutil.copytree(sound["dynamic"][0], tmp_path / "source")
    (source / JINJA).write_text("{% if messages %}{{ messages[0].content }}<|user|>")
    [found] = findings(convert(source, tmp_path / "out").folder, source)
    assert (found.status, "Unexpected end of template" in found.cause) == ("failed", True)


def test_an_unlisted_turn_end_becomes_a_stop_id(sound, tmp_path):
    from mlx_lm import load

    source = shutil.copytree(sound["dynamic"][0], tmp_path / "source")
    (source / JINJA).write_text(tiny.CHAT_TEMPLATE.replace("</s>", "<|system|>"))
    result = tiny.run("convert", source, "--no-verify", "-o", out := tmp_path / "out")
    assert "It becomes the stop id 5" in " ".join(result.output.split())
    assert load(out)[1].eos_token_ids == {1, 5}
    assert findings(out, source) == []
    bare = shutil.copytree(out, tmp_path / "bare", ignore=shutil.ignore_patterns("conversion.json"))
    steps = [(out, GENERATION), (out, CONFIG), (bare, GENERATION), (bare, CONFIG)]
    # The last is what a converter that only copies the source's files would write.
    for (out, name), status in zip(steps, ("failed", "failed", "failed", "warning"), strict=True):
        tiny.edit_json(out / name, eos_token_id=1)
        [found] = findings(out, source)
        assert (found.status, "runs on past '<|system|>'" in found.cause) == (status, True)


@pytest.mark.parametrize(
    ("body", "end"),
    [
        ("{{ '<A>' + m['content'] | trim + '<E>\\n' }}", "<E>"),
        ("{% set content = '<A>' ~ m.content ~ '<E>' %}{{ content }}", "<E>"),
        ("{% for part in m.content %}{{ part.text }}{% endfor %} <E>", "<E>"),
        ("{% generation %}{{ m.content }}{% endgeneration %}<E>", "<E>"),
        ("{{ m.content }}{% if m.tool_calls %}<T>{% endif %}<E>", "<E>"),
        ("{% if m.role == 'user' %}{{ m.content }}<A>{% else %}{{ m.content }}<E>{% endif %}", "<E>"),
        ("{{ m.reasoning_content }}<T>{{ m.content }}{{ '<E>' if m.role != 'user' else '<A>' }}", "<E>"),
        (
            "{% if m.role in ['user'] %}{{ m.content }}<E>{% else %}{{ m.content + eos_token }}{% endif %}",
            None,
        ),
        ("{{ m.content }}{% if not loop.last %}<E>{% else %}<S>{% endif %}", None),
        ("<A>{{ m.content }}", None),
        ("{{ m.content }}\nUser: <E>", None),
    ],
)
def test_the_turn_end_is_read_from_the_templates_shape(body, end):
    template = "{% for m in messages %}" + body + "{% endfor %}<A>"
    assert turn_end(template, ["<A>", "<E>", "<S>", "<T>"], ["<S>"]) == end


def test_the_users_text_only_measures_the_loss(shop, tmp_path):
    (text := tmp_path / "text.txt").write_text("a" * 600)
    folder = shutil.copytree(shop.sound("llama", 4), tmp_path / "out")
    tiny.edit_json(folder / CONFIG, rope_theta=3e4)
    assert verify(folder, text=text).first_divergence.module == "model.layers.0.self_attn"
