"""What a bug report needs to know about this machine, and whether the main job runs on it.

Each part imports what it looks at, so that a broken library costs only its own lines.
"""

import logging
import os
import platform
import resource
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from mlx_assay import __version__
from mlx_assay.devices.trust import DEVICE_VARIABLE, SelfCheck, forget_outcomes, gpu_allowed, problem_with
from mlx_assay.disk import cache_folder
from mlx_assay.log import logger, without_tokens
from mlx_assay.macos import machine_memory

_PACKAGES = ("mlx", "mlx-lm", "mlx-vlm", "torch", "transformers", "peft", "huggingface-hub", "numpy")
HUB_SECONDS = 5.0


def machine_report(*, recheck: bool = False) -> dict[str, Any]:
    """Plain data, with no token and no path of the user's. `recheck` drops the remembered outcomes first."""
    gpu_allowed()
    if recheck:
        forget_outcomes()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    report = {
        "versions": _versions(),
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
        "devices": {"mlx": _attempt(_mlx_device), "pytorch": _attempt(_torch_device)},
        "memory_bytes": machine_memory(),
        "free_bytes": _free_bytes(),
        "open_files": {"soft": _limit(soft), "hard": _limit(hard)},
        "hub": _hub_login(),
        "kernels": _attempt(_kernels),
        "checks": [*_outcomes("MLX", _mlx_checks), *_outcomes("PyTorch", _torch_checks)],
    }
    problem = _attempt(_convert_and_verify)
    return report | {"ok": not problem, "problem": problem or None}


def _attempt(part: Callable[[], str]) -> str:
    try:
        return _public(part())
    except Exception as error:
        logger.debug("The traceback:", exc_info=True)
        return _public(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}")


def _public(text: str) -> str:
    home = os.path.expanduser("~")  # noqa: PTH111 (pathlib's raises where there is no home)
    return without_tokens(text.replace(f"{home}/", "~/") if home != "/" else text)


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"mlx-assay": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions


def _limit(files: int) -> int | None:
    return None if files == resource.RLIM_INFINITY else files


def _free_bytes() -> dict[str, int | None]:
    def downloads() -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE)

    places = {"here": Path.cwd, "downloads": downloads, "cache": lambda: cache_folder("")}
    free: dict[str, int | None] = {}
    for name, place in places.items():
        try:
            path = place().absolute()
            free[name] = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
        except (OSError, ImportError):
            free[name] = None
    return free


def _cpu() -> str:
    return "CPU" if gpu_allowed() else f"CPU, as {DEVICE_VARIABLE} asks"


def _mlx_device() -> str:
    from mlx_assay.devices.mlx_gpu import gpu_model, gpu_name, uses_gpu

    return f"{gpu_name()}, {gpu_model()}" if uses_gpu() else _cpu()


def _torch_device() -> str:
    from mlx_assay.devices.torch_gpu import gpu_model, offered_gpu, reference_check

    return f"{reference_check(gpu).gpu}, {gpu_model(gpu)}" if (gpu := offered_gpu()) else _cpu()


def _kernels() -> str:
    from mlx_assay.kernels import missing_kernels

    return f"missing {', '.join(missing)}" if (missing := missing_kernels()) else "built"


def _hub_login() -> str:
    """The client's `whoami` takes no time-out, and a dead network can hold a name lookup for minutes."""
    answers: list[str] = []
    asking = threading.Thread(target=lambda: answers.append(_ask_hub()), daemon=True)
    asking.start()
    asking.join(HUB_SECONDS)
    return answers[0] if answers else f"no answer in {HUB_SECONDS:g} s"


def _ask_hub() -> str:
    try:
        import huggingface_hub as hub

        if not hub.get_token():
            return "not logged in"
        if hub.is_offline_mode():
            return "a token is set, and not checked in offline mode"
        account = hub.HfApi().whoami()
        role = account.get("auth", {}).get("accessToken", {}).get("role", "unknown")
        return _public(f"logged in as {account['name']}, with a {role} token")
    except Exception as error:
        # Its message may quote the request, and so the token.
        if getattr(getattr(error, "response", None), "status_code", None) == 401:
            return "the Hub refuses the token; run `hf auth login`"
        return f"the Hub could not be asked ({type(error).__name__})"


def _outcomes(library: str, checks: Callable[[], list[SelfCheck]]) -> Iterator[dict[str, str]]:
    listed: list[SelfCheck] = []

    def collect() -> str:
        listed.extend(checks())
        return ""

    if error := _attempt(collect):
        yield {"work": f"{library}'s GPU", "status": "error", "detail": error}
    elif not listed:
        yield {"work": f"{library}'s GPU", "status": "skipped", "detail": "none is in use"}
    for check in listed:
        problem = _public(problem_with(check))
        yield {"work": check.work, "status": "failed" if problem else "passed", "detail": problem}


def _mlx_checks() -> list[SelfCheck]:
    """Those of the usual widths. A job with another width checks that one itself."""
    import mlx.core as mx

    from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
    from mlx_assay.devices.mlx_checks import USUAL_PACKING, model_checks, tensor_checks, training_checks
    from mlx_assay.devices.mlx_gpu import uses_gpu
    from mlx_assay.quantize.kv.store import gpu_ways, way_check
    from mlx_assay.quantize.rtn import rounding_check
    from mlx_assay.quantize.width import Width

    if not uses_gpu():
        return []
    return [
        *tensor_checks(),
        *(rounding_check(Width(bits), FLOAT_DTYPES["bfloat16"]) for bits in (4, 8)),
        *model_checks([None, USUAL_PACKING], "bfloat16"),
        *training_checks([USUAL_PACKING], "bfloat16"),
        *(way_check(way, bits, 64, 128, mx.bfloat16, False) for way in gpu_ways() for bits in (4, 8)),
    ]


def _torch_checks() -> list[SelfCheck]:
    from mlx_assay.devices.torch_gpu import offered_gpu, reference_check
    from mlx_assay.quantize.self_check import calibration_check

    return [reference_check(gpu), calibration_check(gpu)] if (gpu := offered_gpu()) else []


def _convert_and_verify() -> str:
    """The main job, on a tiny random model. The result is what went wrong, or nothing."""
    from safetensors.torch import save_file

    from mlx_assay.convert import convert
    from mlx_assay.devices.torch_gpu import tiny_model
    from mlx_assay.verify import verify

    with tempfile.TemporaryDirectory(prefix="mlx-assay-") as scratch, _without_notices():
        source, model = Path(scratch, "source"), tiny_model("llama")
        model.config.save_pretrained(source)
        save_file(model.state_dict(), source / "model.safetensors", {"format": "pt"})
        report = verify(convert(source, Path(scratch, "out"), bits=8).folder)
    return "" if report.passed else report.verdict


@contextmanager
def _without_notices() -> Iterator[None]:
    level = logger.level
    logger.setLevel(level if level == logging.DEBUG else logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
