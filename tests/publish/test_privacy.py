"""Nothing of the user's own text or image is uploaded."""

import json

from mlx_assay.convert import convert
from mlx_assay.publish import publish
from mlx_assay.quantize.kv.profile.api import profile
from mlx_assay.verify import verify
from tests import tiny
from tests.models.vision import made, others

REPO = "ada/tiny-8bit"


def leaks(hub, *secrets):
    files = hub.repos[REPO].files
    return [(name, secret) for name in files for secret in secrets if secret.encode() in files[name]]


def test_a_text_stays_on_the_local_page_and_its_figures_go(hub, folder, tmp_path):
    (text := tmp_path / "diagnoses.txt").write_text("Quillon has gout. " * 30)
    report, cache = verify(folder, text=text, kv_bits=8), profile(folder, text=text, tokens=512, bits=8)
    with (folder / "recipe.toml").open("a") as recipe:
        recipe.write(f'gates.Text = "{text}"\nkv.text = "{text.name}"\ncalibration = "{text}"\n')
    tiny.edit_json(folder / "config.json", output_dir="/srv/clinic/run")
    tiny.edit_json(folder / "parity.json", files=verify(folder, output=tmp_path / "other").files)
    publish(folder, REPO)
    hashes = (report.settings.text.sha256, cache.text_sha256, report.source_stamp)
    assert not leaks(hub, "Quillon", "has gout", "diagnoses", "clinic", *hashes)
    sent = json.loads(hub.repos[REPO].files["parity.json"])
    assert (sent["greedy"], sent["quantization"]["worst"]) == ([], [])
    assert sent["quantization"]["kl"] == report.loss.kl and "kv-profile.json" in hub.repos[REPO].files
    assert "Quillon" in (folder / "parity.html").read_text()


def test_an_image_leaves_no_name_or_hash(hub, tmp_path):
    made.noise(60, 60).save(image := tmp_path / "passport.png")
    folder = convert(others.save(tmp_path / "source", "idefics3"), tmp_path / "out", bits=8).folder
    report = verify(folder, image=image)
    publish(folder, REPO)
    assert not leaks(hub, "passport", report.settings.image.sha256)
