"""Xet, the Hub's default transfer, raises Python's built-in errors. Here they are injected."""

import errno

import huggingface_hub
import pytest

from mlx_assay.errors import InputError
from mlx_assay.publish.upload import File, Upload
from tests import tiny

ERRORS = [
    TimeoutError("Timeout: no answer"),
    ConnectionError("Network error: for url (https://cas.example/x?Signature=secret)"),
    RuntimeError("Data integrity error: a hash differs"),
]
REFUSED = PermissionError("Authentication error: the token expired")


def fail_once(monkeypatch, owner, name, error, when=lambda *_: True):
    real, pending = getattr(owner, name), [error]

    def failing(*arguments, **options):
        if pending and when(*arguments):
            raise pending.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


def upload():
    return Upload("ada/tiny", {"config.json": File.of(b"{}")}, "Upload", public=False, pull_request=False)


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_upload_is_tried_again(hub, monkeypatch, error):
    monkeypatch.setattr("mlx_assay.publish.repo.sleep", lambda _: None)
    fail_once(monkeypatch, huggingface_hub.HfApi, "preupload_lfs_files", error)
    upload().send()
    assert hub.repos["ada/tiny"].files["config.json"] == b"{}"


@pytest.mark.parametrize(("error", "raised"), [(REFUSED, InputError), (OSError(errno.EIO, "disk"), OSError)])
def test_a_refusal_or_a_fault_of_the_disk_is_not(hub, monkeypatch, error, raised):
    fail_once(monkeypatch, huggingface_hub.HfApi, "preupload_lfs_files", error)
    with pytest.raises(raised):
        upload().send()


@pytest.mark.parametrize("error", [*ERRORS, REFUSED], ids=lambda error: type(error).__name__)
def test_a_failed_download_is_named_and_can_be_repeated(hub, original, tmp_path, monkeypatch, error):
    hub.serve("acme/tiny", original)
    fail_once(monkeypatch, huggingface_hub, "hf_hub_download", error, lambda _, name: "safetensors" in name)
    command = ("convert", "acme/tiny", "--no-verify", "-o", tmp_path / "out")
    result = tiny.run(*command)
    assert result.exit_code == 2 and "The download of model.safetensors" in result.stderr
    assert "secret" not in result.stderr
    assert tiny.run(*command).exit_code == 0
