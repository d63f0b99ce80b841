"""An error of ours is not passed off as the user's, nor as a verdict."""

import mlx.core as mx
import pytest
from mlx_lm.models import cache as stock

from mlx_assay.errors import InputError
from mlx_assay.quantize.kv import files
from tests import tiny


def broken(error):
    def raises(*_, **__):
        raise error

    return raises


def test_a_bug_in_our_paged_cache_is_not_hidden(tmp_path, monkeypatch):
    source = tiny.save_model(tmp_path, "qwen2")
    monkeypatch.setattr("mlx_assay.quantize.kv.paged.cache.PagedCache.select", broken(AttributeError("ours")))
    with pytest.raises(AttributeError, match="ours"):
        tiny.run("generate", source, "--prompt", "One", "--prompt", "Another", "--max-tokens", 1)


def test_a_sound_prompt_cache_is_not_called_damaged(tmp_path, monkeypatch):
    (cache := stock.KVCache()).update_and_fetch(*mx.ones((2, 1, 1, 3, 32)))
    stock.save_prompt_cache(str(path := tmp_path / "cache.safetensors"), [cache])
    monkeypatch.setattr(files, "is_finite", broken(RuntimeError("[METAL] out of memory")))
    with pytest.raises(RuntimeError, match="METAL"):
        files.read_file(path)
    monkeypatch.setattr(files, "tidy", broken(AttributeError("ours")))
    with pytest.raises(InputError, match=r"Cannot read .* a bug in mlx-assay"):
        files.read_file(path)


def test_a_check_that_could_not_run_outranks_a_failed_variant(tmp_path, monkeypatch):
    from mlx_assay.verify import api

    real, erring = api.verify_into, broken(api.CheckCouldNotRun("The loss check could not run."))
    monkeypatch.setattr(api, "verify_into", lambda f, *a: (real if f.name.endswith("-a") else erring)(f, *a))
    source, recipe = tiny.save_model(tmp_path / "base"), tmp_path / "r.toml"
    recipe.write_text(f'source = "{source}"\n[variants.a]\nbits = 8\ngates.max_kl = 0\n[variants.b]\n')
    result = tiny.run("run", recipe, "-o", tmp_path)
    assert result.exit_code == 2 and "failed" in result.stdout
