import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from mlx_assay.convert import convert
from mlx_assay.models.families import phi3_v
from mlx_assay.models.vision.images import default_picture
from tests import tiny
from tests.models import phi
from tests.models.vision import made as vision

# The second passes Phi-3's LongRoPE limit in its reply.
PROMPTS = ["Hi", "A much, much longer prompt", "Mid one"]
FAMILIES = {
    "llama": tiny.save_model,
    "phi3": phi.save,
    "qwen2": lambda folder: tiny.save_model(folder, "qwen2"),
    # mlx-lm's Gemma 2 broadcasts a batch's mask over the wrong axis.
    "gemma2": lambda folder: tiny.save_model(folder, "gemma2", head_dim=32, tie_word_embeddings=True),
    "gemma3": lambda folder: tiny.save_model(
        folder,
        "gemma3_text",
        head_dim=32,
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"],
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("generate")
    for name, save in FAMILIES.items():
        convert(save(root / name), root / f"{name}-mlx")
    convert(root / "llama", root / "llama-4bit", bits=4)
    return root


def replies(folder, *flags, prompts=PROMPTS[:1], max_tokens=10):
    given = [word for prompt in prompts for word in ("--prompt", prompt)]
    result = tiny.run("generate", folder, *given, "--max-tokens", max_tokens, "--json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["replies"]


def tokens(*arguments, **options):
    return [reply["tokens"] for reply in replies(*arguments, **options)]


@functools.cache
def in_transformers(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    return model, transformers.AutoTokenizer.from_pretrained(source)


def torch_tokens(source, prompt, max_tokens=10, **options):
    model, tokenizer = in_transformers(source)
    messages = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    output = model.generate(torch.tensor([ids]), max_new_tokens=max_tokens, do_sample=False, **options)
    return output[0, len(ids) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_gives_each_prompts_own_tokens_as_transformers_does(made, family):
    # Without its cache, transformers changes LongRoPE's factors at every position, as the model requires.
    expected = [torch_tokens(made / family, prompt, use_cache=False) for prompt in PROMPTS]
    assert tokens(made / f"{family}-mlx", prompts=PROMPTS[1:2]) == expected[1:2]
    assert tokens(made / f"{family}-mlx", prompts=PROMPTS) == expected


@pytest.mark.parametrize(("family", "beams"), [("llama", 2), ("phi3", 4), ("gemma2", 2), ("gemma3", 4)])
def test_beams_give_transformers_tokens(made, family, beams):
    expected = torch_tokens(made / family, PROMPTS[1], num_beams=beams, use_cache=False)
    assert tokens(made / f"{family}-mlx", "--beams", beams, prompts=PROMPTS[1:2]) == [expected]


@pytest.mark.parametrize("seed", range(4))
def test_beams_that_stop_early_give_transformers_tokens(made, tmp_path, seed):
    stops = [1, *np.random.default_rng(seed).integers(6, 320, 25).tolist()]
    folder = shutil.copytree(made / "llama-mlx", tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=stops)
    expected = torch_tokens(made / "llama", "Hi", 40, num_beams=3, eos_token_id=stops)
    assert expected[-1] in stops
    assert tokens(folder, "--beams", 3, max_tokens=40) == [expected]


def test_any_stop_id_ends_its_own_row_and_is_not_shown(made, tmp_path):
    prompts = ["Hi", "A much longer prompt."]
    first, second = tokens(made / "llama-mlx", prompts=prompts)
    stop = next(token for token in first[2:] if token not in second and token < 262)
    folder = shutil.copytree(made / "llama-mlx", tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[1, stop])
    ended, whole = replies(folder, prompts=prompts)
    kept = first[: first.index(stop)]
    assert (ended["tokens"], ended["stopped"]) == ([*kept, stop], True)
    assert ended["text"] == transformers.AutoTokenizer.from_pretrained(folder).decode(kept)
    assert (whole["tokens"], whole["stopped"]) == (second, False)


def test_sampling_follows_the_seed_and_top_p(made):
    def sampled(*flags):
        return tokens(made / "llama-mlx", "--temperature", 1, *flags)

    assert sampled("--seed", 1) == sampled("--seed", 1) != sampled("--seed", 2)
    assert sampled() != sampled()
    assert sampled("--top-p", 1e-6) == tokens(made / "llama-mlx")


def test_quantizing_while_loading_equals_the_folder_and_writes_nothing(made):
    before = sorted(made.rglob("*"))
    assert tokens(made / "llama", "--bits", 4) == tokens(made / "llama-4bit") != tokens(made / "llama")
    assert sorted(made.rglob("*")) == before


def test_a_quantized_folder_follows_stock_logits(made):
    prompt = transformers.AutoTokenizer.from_pretrained(made / "llama").encode("Hi there")
    [reply] = tokens(made / "llama-4bit", "--raw", prompts=["Hi there"])
    logits = tiny.stock_logits(made / "llama-4bit", [prompt + reply])
    assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == reply


def test_streamed_text_is_the_reply_with_control_characters_escaped(made):
    from mlx_assay.log import printable

    result = tiny.run("generate", made / "llama-mlx", "--prompt", "Hi", "--max-tokens", 25)
    assert result.stdout == printable(replies(made / "llama-mlx", max_tokens=25)[0]["text"]) + "\n"
    assert "a second" in result.stderr


def test_one_flag_takes_several_prompts(made):
    assert tokens(made / "llama-mlx", *PROMPTS[1:]) == tokens(made / "llama-mlx", prompts=PROMPTS)


def test_a_file_of_prompts_shares_its_system_message_and_waits_for_room(made, tmp_path):
    def generated(*flags):
        return json.loads(
            tiny.run("generate", made / "llama-mlx", *flags, "--max-tokens", 4, "--json").stdout
        )

    system, file = "Answer as a ferryman would. " * 8, tmp_path / "prompts.jsonl"
    chat = [{"role": "system", "content": system}, {"role": "user", "content": PROMPTS[2]}]
    file.write_text("\n".join(map(json.dumps, [PROMPTS[0], {"prompt": PROMPTS[1]}, {"messages": chat}])))
    alone = [generated("--system", system, "--prompt", prompt) for prompt in PROMPTS]
    # A token takes 1,024 bytes.
    together = generated("--system", system, "--prompts", file)
    in_turn = generated("--system", system, "--prompts", file, "--max-cache", "300kB")
    assert together["replies"] == in_turn["replies"] == [each["replies"][0] for each in alone]
    assert in_turn["cache_bytes"] <= 300_000 < together["cache_bytes"] < 400_000
    assert "Line 2 of" in generated("--system", system, "--prompts", file, "--max-cache", "270kB")["error"]
    beams = generated("--system", system * 2, "--prompt", "Hi", "--beams", 8)
    assert beams["cache_bytes"] < 1.4 * 1024 * beams["prompt_tokens"]


def test_a_reply_that_fills_the_cache_ends_with_a_warning(made):
    result = tiny.run(
        "generate", made / "llama-mlx", "--raw", "--prompt", "Hi", "--max-cache", 20 * 1024, "--json"
    )
    assert len(json.loads(result.stdout)["replies"][0]["tokens"]) == 2 and "--max-cache" in result.stderr


def test_prompts_share_their_image(tmp_path, monkeypatch):
    folder = convert(vision.save_phi3_v(tmp_path / "source", crops=1), tmp_path / "out").folder
    default_picture().save(photo := tmp_path / "photo.png")
    alone = [tokens(folder, "--image", photo, prompts=[prompt], max_tokens=3)[0] for prompt in PROMPTS[:2]]
    seen, embed = [], phi3_v.ImageEmbedding.__call__
    monkeypatch.setattr(phi3_v.ImageEmbedding, "__call__", lambda *given: seen.append(1) or embed(*given))
    assert tokens(folder, "--image", photo, prompts=PROMPTS[:2], max_tokens=3) == alone and len(seen) == 1


def test_a_prompt_past_dynamic_ntks_limit_is_rotated_for_its_whole_length(tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_assay.quantize.kv.decoding.single.PREFILL_TOKENS", 16)
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    source = tiny.save_model(tmp_path, max_position_embeddings=16, rope_parameters=rope)
    prompts = [f"{PROMPTS[1] * 2}{end}" for end in ("", " Why not?")]
    expected = [torch_tokens(source, prompt, 4) for prompt in prompts]
    assert tokens(source, prompts=prompts, max_tokens=4) == expected
    assert tokens(source, prompts=prompts[:1], max_tokens=4) == expected[:1]


def test_a_capped_folder_stops_at_its_limit(made, tmp_path):
    source = phi.save(tmp_path / "source", sliding_window=None)
    folder = convert(source, tmp_path / "capped", cap_context=True).folder
    assert len(tokens(folder, "--raw", prompts=["x" * 25])[0]) == phi.LIMIT - 25
    assert "--cap-context" in tiny.run("generate", folder, "--prompt", "x" * 40).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "no prompt"),
        (["--prompt", "", "--raw"], "empty"),
        (["--prompt", "a", "--max-tokens", 0], "--max-tokens"),
        (["--prompt", "a", "--temperature", "nan"], "--temperature"),
        (["--prompt", "a", "--top-p", 0.5], "--temperature"),
        (["--prompt", "a", "--seed", -1], "--seed"),
        (["--prompt", "a", "--beams", 2, "--temperature", 1], "does not sample"),
        (["--prompt", "a", "--image", "photo.png"], "does not take images"),
        (["--prompt", "a", "--kv-bits", 7], "7"),
        (["--prompts", "missing.txt"], "Cannot read"),
        (["--prompts", "a.txt", "b.txt"], "takes one file"),
        (["--prompt", "a", "--max-cache", "much"], "is not a size"),
        (["--prompt", "a", "--raw", "--system", "b"], "--system"),
        (["--prompt", "caf\udce9"], "UTF-8"),
    ],
)
def test_bad_input_names_its_cause(made, flags, cause):
    result = tiny.run("generate", made / "llama-mlx", *flags)
    assert result.exit_code == 2
    assert cause in result.stderr
