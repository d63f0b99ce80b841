"""The model card: our section, plot and metadata, placed inside whatever the user wrote.

The file runs from escaping text, through reading existing cards and drawing the plot, to writing the card.
"""

import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import jinja2
import yaml
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.formats.sentence import TASK
from mlx_assay.checkpoint.source import is_draft_file
from mlx_assay.checkpoint.text import read_text
from mlx_assay.errors import InputError
from mlx_assay.log import notice, printable
from mlx_assay.models.registry import family_for
from mlx_assay.publish.contents import Contents
from mlx_assay.publish.names import LICENCE, PLOT
from mlx_assay.publish.repo import retried
from mlx_assay.quantize.kv.profile.api import read_profile
from mlx_assay.runtimes.memory import GIB, USUAL_CONTEXT, footprint
from mlx_assay.runtimes.snippets import snippet
from mlx_assay.tasks.task import task_named
from mlx_assay.transforms.basis import BASIS
from mlx_assay.units import format_bytes
from mlx_assay.verify.report.schema import Report, SourceName

# `$` starts maths on the Hub. A colon, `www.` and `@` can start a link or an emoji.
_ACTIVE = re.compile(r"[\\`*_\[\]|~#!$@{}]|:(?=\S)|(?<=www)\.|^[-+=]", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)](?!\S))")

CARD = "README.md"
_INHERITED = ("license", "license_name", "license_link", "pipeline_tag", "language")
_MAX_METADATA_CHARACTERS = 1_000_000

_COLOUR = "#2f6fb0"

_SECTION = "<!-- mlx-assay:start -->", "<!-- mlx-assay:end -->"
_SET_SECTION = "<!-- mlx-assay:set:start -->", "<!-- mlx-assay:set:end -->"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Markdown(str):
    """Text that needs no more escaping."""


def as_text(value: object) -> Markdown:
    """Escape untrusted text, for use within one line of Markdown."""
    line = _ACTIVE.sub(r"\\\g<0>", printable(" ".join(str(value).split())))
    return Markdown(html.escape(_LIST_NUMBER.sub(r"\1\\", line), quote=False))


def as_block(text: str, language: str) -> Markdown:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return Markdown(f"{fence}{language}\n{text.strip()}\n{fence}")


class Card(NamedTuple):
    """YAML metadata and Markdown. The Hub client's `RepoCard` would drop parts of a user's card."""

    metadata: dict[str, Any]
    markdown: str

    @classmethod
    def parse(cls, text: str, name: str) -> "Card":
        header = re.match(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", text, re.DOTALL | re.MULTILINE)
        if not header:
            return cls({}, text)
        try:
            metadata = yaml.safe_load(header[1]) if len(header[1]) < _MAX_METADATA_CHARACTERS else False
        except (yaml.YAMLError, ValueError, RecursionError):
            metadata = False
        if not isinstance(metadata, dict | None):
            raise InputError(
                f"{name} does not start with valid YAML metadata. Mend what is between its --- lines."
            )
        return cls(metadata or {}, text[header.end() :])

    def __str__(self) -> str:
        header = yaml.safe_dump(self.metadata, sort_keys=False, allow_unicode=True)
        return f"---\n{header}---\n\n{self.markdown.strip()}\n"


def own_card(folder: Path, repo: str | None) -> Card:
    """The folder's card, or else the one in the repo, where the user may have edited it."""
    if local := next((path for path in folder.iterdir() if path.name.lower() == CARD.lower()), None):
        return Card.parse(read_text(local), str(local))
    return Card.parse(_hub_card(repo, None) if repo else "", f"The card of {repo}")


def inherited_metadata(
    source: Path | None, origin: SourceName | None, *, may_be_offline: bool
) -> dict[str, Any]:
    """The licence, task and languages on the source's card. Whatever is not text is left out."""
    text = ""
    if source and source.is_absolute() and (source / CARD).is_file():
        text = read_text(source / CARD)
    elif origin and origin.revision:
        try:
            text = _hub_card(origin.repo, origin.revision, patient=not may_be_offline)
        except InputError:
            if not may_be_offline:
                raise
            notice(f"Note: the card of {origin.id} is out of reach, so its licence is not shown.")
    try:
        metadata = Card.parse(text, "The source's card").metadata
    except InputError as error:
        notice(f"Note: {error}")
        return {}
    return {key: words for key in _INHERITED if (words := _words(metadata.get(key)))}


def validate_card(text: str) -> None:
    """Ask the Hub if it accepts the metadata. Its client asks only after uploading the weights."""

    def ask() -> None:
        body = {"content": text, "repoType": "model"}
        url = f"{hub.HfApi().endpoint}/api/validate-yaml"
        response = get_session().post(url, json=body, headers=build_hf_headers())
        if response.status_code == 400:
            reasons = "; ".join(str(error.get("message")) for error in response.json().get("errors", ()))
            raise InputError(
                f"The Hub refuses the card's metadata: {reasons}. Set it in a {CARD} in the folder."
            )
        hf_raise_for_status(response)

    retried(ask, "checking the card")


def _words(value: Any) -> str | list[str]:
    if isinstance(value, list):
        # YAML reads Norwegian's code, no, as false.
        items = ("no" if item is False else item for item in value)
        return [" ".join(item.split()) for item in items if isinstance(item, str)]
    return " ".join(value.split()) if isinstance(value, str) else ""


def _hub_card(repo: str, commit: str | None, *, patient: bool = True) -> str:
    def download() -> str:
        try:
            # Given a branch and a bad connection, the client would fall back on an old copy in its cache.
            revision = commit or hub.HfApi().model_info(repo).sha
            return read_text(Path(hub.hf_hub_download(repo, CARD, revision=revision)))
        except (
            errors.RemoteEntryNotFoundError,
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
        ):
            return ""

    doing = f"reading the card of {repo}"
    return retried(download, doing) if patient else retried(download, doing, retries=0)


def parity_plot(report: Report) -> bytes | None:
    """A PNG of the error by layer and the KL by kind of text. The same report gives the same bytes."""
    from matplotlib.figure import Figure

    errors = [
        (layer.layer, 100 * layer.accumulated) for layer in report.layers if layer.accumulated is not None
    ]
    kinds = report.loss.by_kind if report.loss else []
    if not errors and not kinds:
        return None
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = list(figure.subplots(1, bool(errors) + bool(kinds), squeeze=False)[0])
    if errors:
        panels[0].plot(*zip(*errors, strict=True), color=_COLOUR, marker=".")
        panels[0].set(xlabel="Layer", ylabel="Error of the output (%)", ylim=(0, None))
        panels[0].locator_params("x", integer=True)
    if kinds:
        panels[-1].barh(range(len(kinds)), [kind.kl for kind in kinds], color=_COLOUR)
        panels[-1].set_yticks(range(len(kinds)), [kind.name for kind in kinds], parse_math=False)
        panels[-1].set(xlabel=f"{report.kind.title} from PyTorch")
        panels[-1].invert_yaxis()
        panels[-1].locator_params("x", nbins=5)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150, metadata={"Software": None})
    return png.getvalue()


def _light(report: Report) -> str:
    return "🟢" if report.is_good else "🟡" if report.passed else "🔴"


# Jinja's own escaping is for HTML. Here every value is escaped for Markdown, unless it is marked as such.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    finalize=lambda value: value if isinstance(value, Markdown) else as_text(value),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"size": format_bytes, "block": as_block, "light": _light}


class Sibling(NamedTuple):
    """A folder of the same set."""

    repo: str
    report: Report


@dataclass(frozen=True)
class CardFacts:
    repo: str
    """A validated id, so it needs no escaping."""
    checkpoint: Checkpoint
    contents: Contents
    origin: SourceName | None
    inherited: dict[str, Any]
    """From the source's card."""
    has_adapter: bool
    has_plot: bool
    siblings: Sequence[Sibling] | None = None

    @property
    def base_model(self) -> str | None:
        """The source's Hub id, if it has one. The Hub refuses any other value."""
        origin = self.origin
        return origin.repo if origin and origin.revision and _HUB_ID.fullmatch(origin.repo) else None


def write_card(facts: CardFacts, own: Card) -> str:
    config, report = facts.checkpoint.config, facts.contents.report
    try:
        family = family_for(config)
        runtime, differences = family.runtime, list(map(str, family.deviations(config)))
        takes_images, kind = family.image_inputs is not None, family.task
    except InputError:
        runtime, differences, takes_images, kind = "mlx-lm", [], False, None
    task = task_named(kind).pipeline_tag or (
        runtime and ("image-text-to-text" if takes_images else "text-generation")
    )
    runtimes = report.runtimes if report else {}
    # The snippet is for a runtime that passed. If none did, it stays with the one that people would take.
    shown = next((name for name, verdict in runtimes.items() if verdict.is_right), runtime)
    section = _TEMPLATES.get_template("card.md.jinja").render(
        repo=Markdown(facts.repo),
        origin=facts.origin,
        base_model=facts.base_model and Markdown(facts.base_model),
        has_adapter=facts.has_adapter,
        widths=_widths(config),
        report=report,
        plot=facts.has_plot and Markdown(PLOT),
        runtime=shown,
        takes_images=takes_images,
        snippet=kind and snippet(facts.checkpoint, facts.repo, with_example=True),
        has_basis=BASIS in facts.contents.files,
        has_draft=any(map(is_draft_file, facts.contents.files)),
        is_chat=_has_chat_template(facts),
        warnings=report.warnings if report else differences,
        kv_profile=read_profile(Path(facts.checkpoint.source.id)),
        recipe=facts.contents.recipe,
        memory=_memory(facts.checkpoint),
    )
    title = f"# {as_text(facts.repo.rpartition('/')[2])}"
    markdown = _with_section(own.markdown.strip() or title, section, _SECTION)
    # A section of its own outlasts a later `publish` of this folder alone, which knows of no set.
    if facts.siblings is not None and (len(facts.siblings) > 1 or _SET_SECTION[0] in markdown):
        markdown = _with_section(markdown, _set_table(facts), _SET_SECTION)
    return str(Card(_metadata(facts, own.metadata, task), markdown))


def _with_section(markdown: str, text: str, marks: tuple[str, str]) -> str:
    """Put a section of ours in place of its earlier version, or else at the end."""
    section = f"{marks[0]}\n\n{text.strip()}\n\n{marks[1]}"
    start = re.search(rf"^{marks[0]}$", markdown, re.MULTILINE)
    end = start and re.compile(rf"^{marks[1]}$", re.MULTILINE).search(markdown, start.end())
    if start and not end:
        raise InputError(f"The card has {marks[0]} and no {marks[1]}. Put that back, or delete the section.")
    if start and end:
        return markdown[: start.start()] + section + markdown[end.end() :]
    return f"{markdown}\n\n{section}"


def _set_table(facts: CardFacts) -> str:
    siblings = sorted(facts.siblings or (), key=lambda sibling: sibling.report.bytes)
    rows = [(Markdown(repo), report) for repo, report in siblings]
    return _TEMPLATES.get_template("set.md.jinja").render(repo=facts.repo, rows=rows) if len(rows) > 1 else ""


def _memory(checkpoint: Checkpoint) -> list[tuple[int | None, int, int | None]]:
    """Tokens, bytes and the smallest Mac's gigabytes: at the usual context, and at the whole one."""
    try:
        needs = footprint(checkpoint.config, sum(tensor.nbytes for tensor in checkpoint.tensors.values()))
    except InputError:
        return []
    if needs is None:
        return []
    lengths = dict.fromkeys(
        [needs.within(USUAL_CONTEXT), needs.context or USUAL_CONTEXT] if needs.cache else [0]
    )
    return [
        (tokens or None, needs.nbytes(tokens), (mac := needs.smallest_mac(tokens)) and mac // GIB)
        for tokens in lengths
    ]


def _tags(facts: CardFacts, own: Any) -> list[Any]:
    """The user's tags, then those that the Hub's filters read. LM Studio lists what is tagged `mlx`."""
    quantization = facts.checkpoint.config.get("quantization")
    bits = quantization.get("bits") if isinstance(quantization, dict) else None
    ours = ["mlx", *([f"{bits}-bit"] if type(bits) is int else [])]
    ours += ["conversational"] if _has_chat_template(facts) else []
    # An earlier upload to this repo may have had another width.
    kept = [
        tag
        for tag in (own if isinstance(own, list) else [own])
        if tag in ours or not re.fullmatch(r"\d-bit", str(tag))
    ]
    return [*kept, *(tag for tag in ours if tag not in kept)]


def _metadata(facts: CardFacts, own: dict[str, Any], task: str | None) -> dict[str, Any]:
    """The card's metadata. The user's values win, except for the library and the base model."""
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
    metadata = inherited | own | {"library_name": "mlx", "tags": _tags(facts, own.get("tags") or [])}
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
    if TASK in facts.checkpoint.config:
        return False
    in_file = any(name in facts.contents.files for name in ("chat_template.jinja", "chat_template.json"))
    return in_file or bool(facts.checkpoint.json("tokenizer_config.json").get("chat_template"))
