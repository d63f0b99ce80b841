from dataclasses import asdict
from typing import Any

import click

from mlx_assay.cli.output import json_option, print_json, print_text
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.log import notice, printable
from mlx_assay.units import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay generate out --prompt "Why is the sky blue?"
  mlx-assay generate out --prompt "Name a river." --prompt "Name a tree." --temperature 0.7 --seed 1
  mlx-assay generate out --prompts questions.txt --system "Answer in one line." --json
  mlx-assay generate out-vision --prompt "What is this?" --image photo.jpg
  mlx-assay generate out-whisper --audio speech.wav
  mlx-assay generate HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 --prompt "Hello" """


@click.command("generate", epilog=EXAMPLES)
@click.argument("folder", metavar="DIR")
@click.argument("further_prompts", nargs=-1, metavar="")
@click.option("--prompt", "prompts", multiple=True, metavar="TEXT...", help="Several run as one batch.")
@click.option("--prompts", "prompt_file", metavar="FILE", help="A prompt on each line, as text or JSONL.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="Shown with every prompt.")
@click.option("--audio", metavar="FILE", help="Transcribe it with Whisper. --json adds word times.")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@click.option("--max-tokens", default=256, show_default=True, metavar="N")
@click.option("--temperature", "--temp", "temperature", default=0.0, help="0 (default) is greedy.")
@click.option("--top-p", default=1.0, help="Sample from this share of the probability.")
@click.option("--seed", type=int, metavar="N", help="Sample the same text each time.")
@click.option("--beams", default=1, metavar="N", help="Beam search.")
@click.option("--kv-bits", type=int, metavar="N", help="2 to 8, or 16 for floats. Default: as profiled.")
@click.option("--prompt-cache", metavar="FILE", help="Continue what `kv save` read.")
@click.option("--max-cache", metavar="SIZE", help="Rows wait if they need more. Default: 3/4 of free memory.")
@click.option("--adapter", metavar="DIR", help="Apply a PEFT or mlx-lm adapter.")
@click.option("--bits", type=int, metavar="N", help="Quantize while loading, and write nothing.")
@click.option("--group-size", type=int, metavar="G", help="With --bits: 32, 64 (default) or 128.")
@click.option(
    "--parallel",
    type=click.Choice(["pipeline", "tensor"], case_sensitive=False),
    default="pipeline",
    help="How ranks share the model under mlx.launch.",
)
@click.option("--trust-remote-code", is_flag=True, help="Let the checkpoint's own Python code run.")
@json_option
def command(
    folder: str,
    prompts: tuple[str, ...],
    further_prompts: tuple[str, ...],
    prompt_file: str | None,
    audio: str | None,
    adapter: str | None,
    bits: int | None,
    group_size: int | None,
    parallel: str,
    trust_remote_code: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Write text with an MLX folder, a Hub id or a Hugging Face folder."""
    if audio is not None:
        _transcribe(folder, audio, as_json)
        return
    from mlx_assay.generate.questions import Question, read_questions
    from mlx_assay.generate.request import Request

    if further_prompts and prompt_file is not None and not prompts:
        raise InputError(f"--prompts takes one file, and {further_prompts[0]} follows it. Join the files.")
    questions = list(map(Question, prompts and prompts + further_prompts))
    questions += [] if prompt_file is None else read_questions(user_path(prompt_file))
    request = Request(prompts=tuple(questions), **flags)
    from mlx_assay.convert.options import Options
    from mlx_assay.distributed.ranks import launched
    from mlx_assay.generate.loading import load_for_generation
    from mlx_assay.generate.replies import generate

    options = Options(bits=bits, group_size=group_size, trust_remote_code=trust_remote_code)
    with launched("generate") as ranks:
        if request.prompt_cache and (adapter or bits or ranks.size > 1):
            raise InputError("A prompt cache fits only the folder that made it, whole and with no adapter.")
        streams = ranks.leads and not as_json and len(request.prompts) == 1 and request.beams == 1
        loaded = load_for_generation(folder, options, adapter, ranks, parallel)
        result = generate(loaded, request, _print_piece if streams else None)
    if not ranks.leads:
        return
    if as_json:
        print_json(asdict(result))
    elif len(result.replies) == 1:
        print_text("" if streams else result.replies[0].text)
    else:
        print_text("\n\n".join(f"> {reply.prompt}\n{reply.text}" for reply in result.replies))
    tokens = sum(len(reply.tokens) for reply in result.replies)
    read = result.prompt_tokens
    notice(
        f"Prompt: {read:,} tokens, {read / result.prompt_seconds:.1f} a second. "
        f"Reply: {tokens:,} tokens, {tokens / result.reply_seconds:.1f} a second. "
        f"Cache: {format_bytes(result.cache_bytes)}."
    )


def _transcribe(folder: str, audio: str, as_json: bool) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(str(option.name)) == click.core.ParameterSource.COMMANDLINE
        if is_given and option.name not in ("folder", "audio", "as_json"):
            named = option.opts[0] if isinstance(option, click.Option) else "further argument"
            raise InputError(f"--audio transcribes one file with the folder as it is, and takes no {named}.")
    from mlx_assay.generate.speech import transcribe

    transcript = transcribe(folder, user_path(audio), with_times=as_json)
    if as_json:
        print_json(asdict(transcript))
    else:
        print_text(transcript.text)


def _print_piece(text: str) -> None:
    click.echo(printable(text), nl=False)
