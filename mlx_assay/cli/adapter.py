"""`mlx-assay adapter convert`, `merge` and `train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from mlx_assay.cli.conversion_flags import asking_for_context, context_option
from mlx_assay.cli.output import json_option, print_json, print_text
from mlx_assay.errors import CheckFailed
from mlx_assay.units import format_bytes

_PATH = click.Path(path_type=Path)

EXAMPLES = """\b
Examples:
  mlx-assay adapter train out --data chats.jsonl -o my-adapter
  mlx-assay generate out --adapter my-adapter --prompt "Hello"
  mlx-assay adapter convert my-adapter -o for-peft
  mlx-assay adapter merge out my-adapter -o merged"""

CONVERT_EXAMPLES = """\b
Examples:
  mlx-assay adapter convert ./peft-adapter -o for-mlx
  mlx-assay adapter convert ./mlx-adapter -o for-peft --base HuggingFaceTB/SmolLM2-135M-Instruct"""

MERGE_EXAMPLES = """\b
Examples:
  mlx-assay adapter merge HuggingFaceTB/SmolLM2-135M-Instruct ./peft-adapter --bits 4 -o merged
  mlx-assay adapter merge out my-adapter --dequantize -o merged

`mlx-assay convert MODEL --adapter ADAPTER` makes the same checks, and has more ways to choose widths."""

TRAIN_EXAMPLES = """\b
Examples:
  mlx-assay adapter train out --data chats.jsonl --mask-prompt -o my-adapter
  mlx-assay adapter train out --data book.txt --steps 1000 --rank 16 --target q_proj --target v_proj

Run the same command again to resume a run that was stopped."""


@click.group("adapter", epilog=EXAMPLES)
def command() -> None:
    """Convert, merge and train LoRA adapters."""


@command.command("convert", epilog=CONVERT_EXAMPLES)
@click.argument("adapter")
@click.option("-o", "--output", type=_PATH, required=True, metavar="DIR")
@click.option("--base", metavar="SOURCE", help="The model that it is for. Default: the one that it names.")
@click.option(
    "--to",
    "layout",
    type=click.Choice(("mlx-lm", "peft"), case_sensitive=False),
    help="Default: the other one.",
)
@json_option
def convert(adapter: str, output: Path, base: str | None, layout: str | None, as_json: bool) -> None:
    """Rewrite a PEFT adapter for mlx-lm, or an mlx-lm adapter for PEFT."""
    from mlx_assay.adapters.convert import convert_adapter

    layout = convert_adapter(adapter, output, base, layout)
    if as_json:
        print_json({"folder": output, "layout": layout})
    else:
        print_text(f"{output}: an adapter for {layout}")


@command.command("merge", epilog=MERGE_EXAMPLES)
@click.argument("model")
@click.argument("adapter")
@click.option("-o", "--output", type=_PATH, default="merged", metavar="DIR", show_default=True)
@click.option("--revision", metavar="R", help="A branch, tag or commit of the model's Hub repo.")
@click.option("--dtype", type=click.Choice(("bfloat16", "float16", "float32"), case_sensitive=False))
@click.option(
    "--bits", type=int, metavar="N", help="Default: the model's widths, or wider to keep the update."
)
@click.option("--group-size", type=int, help="32, 64 (default) or 128.")
@click.option("-d", "--dequantize", is_flag=True, help="Write floats from a quantized model.")
@context_option
@click.option("--trust-remote-code", is_flag=True, help="Let the checkpoint's own Python code run.")
@click.option("--no-verify", is_flag=True, help="Do not compare the result with PEFT and PyTorch.")
@json_option
def merge(
    model: str, output: Path, revision: str | None, no_verify: bool, as_json: bool, **options: Any
) -> None:
    """Fold a PEFT or mlx-lm adapter into a float or quantized model, and verify the MLX folder."""
    from mlx_assay.cli.verify import print_report
    from mlx_assay.convert.options import Options
    from mlx_assay.workflow import FolderSpec, MadeFolder, make_folder

    def make(context: str | None) -> MadeFolder | None:
        spec = FolderSpec(Options(**options, context=context), verifies=not no_verify)
        return make_folder(model, output, spec, revision=revision)

    made = asking_for_context(make, options.pop("context"))
    if made is None:
        return
    folder, report = made.conversion.folder, made.report
    if as_json:
        print_json(
            {
                "folder": folder,
                "update_kept": made.update_kept,
                "bytes": made.tensor_bytes,
                "peft_error": made.peft_error,
                "report": report and report.model_dump(mode="json"),
            }
        )
    else:
        print_text(f"{folder}: merged, {format_bytes(made.tensor_bytes)}")
        if made.update_kept is not None:
            print_text(f"It keeps {made.update_kept:.0%} of the adapter's update")
        if made.peft_error is not None:
            print_text(f"The merge's logits are within {made.peft_error:.1e} of PEFT's")
        if report:
            print_report(report)
    if report and not report.passed:
        raise CheckFailed(f"{folder} did not pass. Its parity.html has the details.")


@command.command("train", epilog=TRAIN_EXAMPLES)
@click.argument("model")
@click.option(
    "--data", type=_PATH, required=True, metavar="FILE", help="Text, JSONL, or mlx-lm's data folder."
)
@click.option("--validation", type=_PATH, metavar="FILE", help="Default: a tenth of the data is held out.")
@click.option("-o", "--output", type=_PATH, default="adapters", metavar="DIR", show_default=True)
@click.option("--steps", type=int, default=200, show_default=True)
@click.option("--batch-size", type=int, default=4, show_default=True)
@click.option("--learning-rate", type=float, default=2e-4, show_default=True)
@click.option("--rank", type=int, default=8, show_default=True)
@click.option("--alpha", type=float, help="The update is scaled by alpha / rank. Default: twice the rank.")
@click.option("--layers", type=int, metavar="N", help="Adapt only the last N layers.")
@click.option("--target", "targets", multiple=True, metavar="NAME", help="Adapt only these, such as q_proj.")
@click.option("--max-length", type=int, default=1024, show_default=True, help="Tokens in an example.")
@click.option("--mask-prompt", is_flag=True, help="Learn only the last reply of a chat.")
@click.option("--seed", type=int, default=0, show_default=True)
@json_option
def train(
    model: str, data: Path, validation: Path | None, output: Path, as_json: bool, **settings: Any
) -> None:
    """Train a LoRA adapter on a float or quantized MLX model."""
    from mlx_assay.adapters.train import TrainingSettings, train_adapter

    history = train_adapter(model, data, output, validation, TrainingSettings(**settings))
    if as_json:
        print_json({"folder": output, **asdict(history)})
        return
    (_, first), (steps, last) = history.validation[0], history.validation[-1]
    print_text(f"{output}: validation loss {first:.4f} before, {last:.4f} after {steps} steps")
    best_step, best = min(history.validation, key=lambda point: point[1])
    if best < 0.99 * last:
        print_text(f"It was lowest at step {best_step} ({best:.4f}). Try fewer steps, or more data.")
