"""`mlx-assay verify`: compare a folder with its PyTorch source."""

import shlex
from typing import TYPE_CHECKING, Any

import click

from mlx_assay.cli.output import json_option, print_json, print_text
from mlx_assay.log import printable
from mlx_assay.units import format_bytes

if TYPE_CHECKING:
    from mlx_assay.verify import Report
    from mlx_assay.verify.report.schema import RuntimeVerdict

EXAMPLES = """\b
Examples:
  mlx-assay verify out
  mlx-assay verify out --text my-documents.txt --max-kl 0.1
  mlx-assay verify mlx-community/Phi-3.5-mini-instruct-4bit \\
      --source microsoft/Phi-3.5-mini-instruct -o report"""


def probe_flags(command: Any) -> Any:
    for option in (
        click.option("--trust-remote-code", is_flag=True, help="Run the checkpoints' own Python code."),
        click.option("--audio", metavar="FILE", help="For Whisper, in place of the built-in speech."),
        click.option("--image", metavar="FILE", help="For a vision model, in place of a generated picture."),
        click.option("--text", metavar="FILE", help="Measure the loss on this text, not the built-in one."),
        click.option("--revision", metavar="R", help="The source's branch, tag or commit."),
        click.option("--source", metavar="SOURCE", help="The PyTorch model, if the folder does not name it."),
    ):
        command = option(command)
    return command


@click.command("verify", epilog=EXAMPLES)
@click.argument("folder", metavar="DIR")
@probe_flags
@click.option(
    "--max-kl",
    type=float,
    metavar="X",
    help="The highest KL, or other loss of a task, that passes. Floats have 0.03.  [default: 0.75]",
)
@click.option("--kv-bits", type=int, metavar="N", help="Also measure a KV cache of this width.")
@click.option("--long", is_flag=True, help="Test prompts past the sliding window and RoPE limit.")
@click.option("--behaviour", "--behavior", is_flag=True, help="Also compare replies, JSON, tools and recall.")
@click.option("--stream", is_flag=True, help="Keep at most two of the source's weight files on disk.")
@click.option(
    "--parallel",
    type=click.Choice(["pipeline", "tensor"], case_sensitive=False),
    default="pipeline",
    help="How ranks share the model under mlx.launch.",
)
@click.option("-o", "--output", metavar="DIR", help="Where the report goes.  [default: the folder]")
@json_option
def command(folder: str, parallel: str, as_json: bool, **flags: Any) -> None:
    """Compare any MLX folder or Hub repo with its PyTorch source, and find where it departs."""
    from mlx_assay.distributed.parts import split_parts
    from mlx_assay.distributed.ranks import this_rank
    from mlx_assay.runtimes.process import start_early

    if this_rank().leads:
        # Its imports then overlap PyTorch's. Nearly every folder is for mlx-lm.
        start_early("mlx-lm", flags["trust_remote_code"])
    from mlx_assay.verify import verify

    if this_rank().size > 1 or split_parts(folder):
        from mlx_assay.verify.ranks import verify_across

        report = verify_across(folder, parallel, **flags)
    else:
        report = verify(folder, **flags)
    if this_rank().leads and as_json:
        print_json(report.model_dump(mode="json"))
    elif this_rank().leads:
        print_report(report)
    if not report.passed:
        click.get_current_context().exit(1)


def print_report(report: "Report") -> None:
    """Print a summary of the report. The last line is the verdict."""
    size = format_bytes(report.bytes)
    rows = {"Size": f"{size}, {report.bits_per_weight:.2f} bits a weight" if report.bits_per_weight else size}
    error = report.conversion.max_abs_error
    # A fault in a tokenizer, or one that only a stock runtime shows, leaves this error small.
    rows["Conversion"] = _status(report.conversion.passed) + (
        f": float32 {report.kind.outputs} within {error:.2g} of PyTorch's"
        if report.conversion.passed and error is not None
        else ""
    )
    if loss := report.loss:
        low, high = loss.kl_interval
        lines = [
            f"{_status(loss.passed)}: {report.kind.loss} {loss.kl:.3g} (95%: {low:.3g} to {high:.3g}), "
            f"99th percentile {loss.kl_p99:.3g}",
            f"top-1 {loss.top1:.1%}, top-5 {loss.top5:.1%}"
            + (f", perplexity {loss.ppl:.4g} against {loss.reference_ppl:.4g}" if loss.ppl else ""),
            ", ".join(f"{part.name} {part.kl:.3g}" for part in loss.by_kind),
        ]
        rows["Quantization" if report.quantization else "Rounding"] = "\n".join(lines)
    if as_run := report.as_run:
        rows["As run"] = "\n".join(
            [f"{report.kind.loss} {as_run.kl:.3g}, top-1 {as_run.top1:.1%}"]
            + [f"{label}: {figure}" for label, figure in report.shown_figures.items()]
        )
    if report.runtimes:
        rows["Runtimes"] = ", ".join(_runtime(*item) for item in report.runtimes.items())
    if report.experts_changed:
        rows["Experts"] = f"{report.experts_changed:.1%} of routings choose other experts"
    if report.kv:
        rows["KV cache"] = f"{report.kv.bits} bits add a KL of {report.kv.kl:.3g}"
    if skills := (report.behaviour or {}).values():
        rows["Behaviour"] = "\n".join(
            f"{skill.words}: {skill.result}" + (f"; the source {skill.source}" if skill.source else "")
            for skill in skills
        )
    if report.loss_shares:
        rows["Lost in"] = ", ".join(f"{part.name} {part.share:.0%}" for part in report.loss_shares)
    if report.advice:
        command = ["mlx-assay", "convert", report.source.id if report.source.revision else "SOURCE"]
        rows["Better"] = "\n".join(
            f"{shlex.join([*command, *advice.flags])}\n  {format_bytes(advice.bytes)}, {advice.words}"
            for advice in report.advice
        )
    for name, text in rows.items():
        print_text(f"{name:14}{text}".replace("\n", f"\n{'':14}"))
    for check in report.checks:
        if check.status != "passed" and check.detail not in report.verdict:
            print_text(f"{check.status.title():14}{check.detail}")
    colour = "green" if report.is_good else "yellow" if report.passed else "red"
    if report.grade_words:
        click.echo(f"{'Grade':14}{click.style(report.grade, colour, bold=True)}. {report.grade_words}")
    click.echo(
        f"{click.style(_status(report.passed).title(), colour, bold=True)}: {printable(report.verdict)}"
    )


def _runtime(name: str, verdict: "RuntimeVerdict") -> str:
    if verdict.status == "skipped":
        return f"{name} not run"
    return (
        f"{name} not run, and would fail"
        if verdict.detail.startswith("Not run")
        else f"{name} {verdict.status}"
    )


def _status(passed: bool) -> str:
    return "passed" if passed else "failed"
