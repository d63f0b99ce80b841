"""Which of a folder's companion files differ from the source's in their bytes. The rest need no parsing."""

from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.companions import MODULES, has_harmful_bom, is_step_file
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.text import parse_object, read_text
from mlx_assay.errors import InputError
from mlx_assay.verify.finding import Finding, failed

Purpose = Literal["licence", "template", "generation", "processor", "code", "steps", "tokenizer"]

# The first match wins.
_PURPOSES: dict[Purpose, tuple[str, ...]] = {
    "code": ("*.py",),
    "licence": ("licen[cs]e*", "copying*", "notice*", "use_policy*"),
    "template": ("chat_template*", "additional_chat_templates/*"),
    "generation": ("generation_config.json",),
    "processor": ("*processor_config.json",),
}


def purpose(name: str) -> Purpose:
    matching = (
        kind for kind, patterns in _PURPOSES.items() if any(fnmatchcase(name.lower(), p) for p in patterns)
    )
    return next(matching, "steps" if is_step_file(name) else "tokenizer")


class FileChanges(NamedTuple):
    states: dict[str, Literal["added", "lost", "changed"]]
    damage: list[Finding]
    """A failure for each file that a runtime cannot read."""

    def of(self, kind: Purpose) -> list[str]:
        return [name for name in self.states if purpose(name) == kind]


def file_changes(folder: Checkpoint, source: Checkpoint) -> FileChanges:
    ours, theirs = folder.companions, source.companions
    changes = FileChanges({}, [])
    for name in sorted({*ours, *theirs}):
        if name not in ours or name not in theirs:
            changes.states[name] = "added" if name in ours else "lost"
        elif folder.source.path(name).read_bytes() != source.source.path(name).read_bytes():
            changes.states[name] = "changed"
    for name in (CONFIG, *ours):
        if cause := _damage(folder, name, is_new=name in changes.states):
            kind = "config" if name == CONFIG else purpose(name)
            changes.damage.append(failed(name, kind, cause))
    return changes


def _damage(folder: Checkpoint, name: str, *, is_new: bool) -> str | None:
    if has_harmful_bom(folder.source, name):
        return f"{name} starts with a byte order mark, which stock runtimes misread. Save it without one."
    if is_new and name.endswith((".json", ".jinja")):
        path = folder.source.path(name)
        try:
            text = read_text(path)
            if name.endswith(".json") and name != MODULES:
                parse_object(text, name, "Copy in the source's file.")
        except InputError as error:
            # A report holds no local path.
            return str(error).replace(str(path), name)
    return None
