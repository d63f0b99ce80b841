"""The model card: our section and metadata, inside whatever the user wrote."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.models.registry import family_for
from mlx_assay.publish.contents import Contents
from mlx_assay.publish.markdown import Markdown, as_block, as_text
from mlx_assay.publish.metadata import Card
from mlx_assay.publish.names import LICENCE, PLOT
from mlx_assay.quantize.kv.profile.api import read_profile
from mlx_assay.units import format_bytes
from mlx_assay.verify.report.schema import SourceName

_START, _END = "<!-- mlx-assay:start -->", "<!-- mlx-assay:end -->"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_TASKS = {"mlx-lm": "text-generation", "mlx-vlm": "image-text-to-text"}

# Jinja's own escaping is for HTML. Here every value is escaped for Markdown, unless it is marked as such.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    finalize=lambda value: value if isinstance(value, Markdown) else as_text(value),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"size": format_bytes, "block": as_block}


@dataclass(frozen=True)
class CardFacts:
    repo: str
    """Checked, so it holds only letters, digits and `/-_.`."""
    checkpoint: Checkpoint
    contents: Contents
    origin: SourceName | None
    inherited: dict[str, Any]
    """From the source's card."""
    has_adapter: bool
    has_plot: bool

    @property
    def base_model(self) -> str | None:
        """The Hub refuses anything but one of its ids."""
        origin = self.origin
        return origin.id if origin and origin.revision and _HUB_ID.fullmatch(origin.id) else None


def write_card(facts: CardFacts, own: Card) -> str:
    config, report = facts.checkpoint.config, facts.contents.report
    try:
        family = family_for(config)
        runtime, differences = family.runtime, family.stock_differences(config)
    except InputError:
        runtime, differences = "mlx-lm", []
    section = _TEMPLATES.get_template("card.md.jinja").render(
        repo=Markdown(facts.repo),
        origin=facts.origin,
        base_model=facts.base_model and Markdown(facts.base_model),
        has_adapter=facts.has_adapter,
        widths=_widths(config),
        report=report,
        plot=facts.has_plot and Markdown(PLOT),
        runtime=runtime,
        is_chat=_has_chat_template(facts),
        warnings=report.warnings if report else differences,
        kv_profile=read_profile(Path(facts.checkpoint.source.id)),
        recipe=facts.contents.recipe,
    )
    title = f"# {as_text(facts.repo.rpartition('/')[2])}"
    markdown = _with_section(own.markdown.strip() or title, f"{_START}\n\n{section.strip()}\n\n{_END}")
    return str(Card(_metadata(facts, own.metadata, _TASKS.get(runtime or "")), markdown))


def _with_section(markdown: str, section: str) -> str:
    """In place of our earlier section, or else at the end."""
    start = re.search(rf"^{_START}$", markdown, re.MULTILINE)
    end = start and re.compile(rf"^{_END}$", re.MULTILINE).search(markdown, start.end())
    if start and not end:
        raise InputError(f"The card has {_START} and no {_END}. Put that back, or delete the section.")
    if start and end:
        return markdown[: start.start()] + section + markdown[end.end() :]
    return f"{markdown}\n\n{section}"


def _metadata(facts: CardFacts, own: dict[str, Any], task: str | None) -> dict[str, Any]:
    """The user's values stand, but for those that say what the files are."""
    own = dict(own)
    if facts.base_model:
        if own.get("base_model", facts.base_model) not in (facts.base_model, [facts.base_model]):
            # That card was another model's, and so was its licence.
            own = {key: value for key, value in own.items() if not str(key).startswith("license")}
        own.pop("base_model_relation", None)
        own["base_model"] = facts.base_model
        if facts.has_adapter or facts.checkpoint.config.get("quantization"):
            own["base_model_relation"] = "finetune" if facts.has_adapter else "quantized"
    inherited = ({"pipeline_tag": task} if task else {}) | facts.inherited
    if "license" in own:
        inherited = {key: value for key, value in inherited.items() if not key.startswith("license")}
    tags = own.get("tags") or []
    tags = tags if isinstance(tags, list) else [tags]
    metadata = inherited | own | {"library_name": "mlx", "tags": tags if "mlx" in tags else [*tags, "mlx"]}
    _complete_licence(metadata, facts)
    # In one order, so that a card that was read back gives the same bytes.
    return dict(sorted(metadata.items(), key=lambda item: str(item[0])))


def _complete_licence(metadata: dict[str, Any], facts: CardFacts) -> None:
    """The Hub refuses `other` without a name and a link."""
    if metadata.get("license") == "other":
        file = next(filter(LICENCE.fullmatch, facts.contents.files), None)
        page = facts.base_model and f"https://huggingface.co/{facts.base_model}"
        if link := metadata.get("license_link") or file or page:
            metadata |= {"license_name": metadata.get("license_name") or "other", "license_link": link}
        else:
            del metadata["license"]
    if "license" not in metadata:
        notice("Note: the card names no licence. To add one, put a README.md with `license:` in the folder.")


def _widths(config: dict[str, Any]) -> str:
    if not isinstance(quantization := config.get("quantization"), dict):
        return f"{config.get('dtype') or config.get('torch_dtype') or 'float'} weights"
    mode = quantization.get("mode", "affine")
    usual = f"{quantization.get('bits')}-bit" if mode == "affine" else mode
    is_mixed = any(isinstance(value, dict) for value in quantization.values())
    return f"{'mostly ' * is_mixed}{usual} weights in groups of {quantization.get('group_size')}"


def _has_chat_template(facts: CardFacts) -> bool:
    in_file = any(name in facts.contents.files for name in ("chat_template.jinja", "chat_template.json"))
    return in_file or bool(facts.checkpoint.json("tokenizer_config.json").get("chat_template"))
