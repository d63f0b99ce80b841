"""`mlx-assay doctor`."""

from collections.abc import Iterator
from typing import Any

import click

from mlx_assay.cli.output import json_option, print_json, print_text
from mlx_assay.errors import CheckFailed
from mlx_assay.units import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay doctor
  mlx-assay doctor --recheck --json"""


@click.command("doctor", epilog=EXAMPLES)
@click.option("--recheck", is_flag=True, help="Forget the GPU's earlier self-checks, and run them again.")
@json_option
def command(recheck: bool, as_json: bool) -> None:
    """Describe this machine for a bug report, check its GPU, and convert and verify a tiny model."""
    from mlx_assay.doctor import machine_report

    report = machine_report(recheck=recheck)
    if as_json:
        print_json(report)
    else:
        for label, text in _lines(report):
            print_text(f"{label:<12} {text}")
    if not report["ok"]:
        raise CheckFailed("A tiny model could not be converted and verified. --debug gives any traceback.")


def _lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, version in report["versions"].items():
        yield name.replace("huggingface-hub", "hub client"), version or "not installed"
    yield "System", report["system"]
    yield "MLX on", report["devices"]["mlx"]
    yield "PyTorch on", report["devices"]["pytorch"]
    yield "Memory", format_bytes(report["memory_bytes"])
    free = {name: "unknown" if n is None else format_bytes(n) for name, n in report["free_bytes"].items()}
    yield "Free disk", "{here} here, {downloads} for downloads, {cache} for our cache".format(**free)
    limits = {name: "no limit" if n is None else f"{n:,}" for name, n in report["open_files"].items()}
    yield "Open files", "{soft} (hard limit: {hard})".format(**limits)
    yield "Hub", report["hub"]
    yield "C kernels", report["kernels"]
    for check in report["checks"]:
        yield (
            "Self-check",
            f"{check['work']}: {check['status']}" + (f" ({check['detail']})" * bool(check["detail"])),
        )
    yield "Main job", "a tiny model was converted and verified" if report["ok"] else report["problem"]
