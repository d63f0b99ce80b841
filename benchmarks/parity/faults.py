"""Does `verify` fail every broken folder, say where and why, and pass every sound one?

python -m benchmarks.parity.faults [broken|sound] [--families llama phi3 ...] [--bits 0 4]
"""

import argparse
import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from mlx_assay.convert import convert
from mlx_assay.reference.cache import reference_cache
from mlx_assay.verify import Report
from mlx_assay.verify.api import examine, open_folder, paired
from mlx_assay.verify.context import Context
from mlx_assay.verify.harness.probes import ProbeOptions
from mlx_assay.verify.report.schema import VerifySettings
from tests import tiny
from tests.verify.faults import FAULTS, SOURCES, Workshop, grade

# Any text that the probes lack.
CALIBRATION = Path(argparse.__file__).read_text(encoding="utf-8")[:4096]


def judged(folder: Path, source: Path) -> Report:
    """`verify`, with no report written."""
    with paired(open_folder(folder), source, None) as pair, reference_cache() as cache:
        return examine(Context(pair, cache, ProbeOptions(), VerifySettings()))


def broken(shop: Workshop, family: str, widths: list[int]) -> Iterator[tuple[str, tuple[bool, ...]]]:
    for bits in widths:
        for fault in FAULTS:
            if fault.applies(family, shop.sound(family, bits or None)):
                folder = shop.broken(family, bits or None, fault.inject, shop.root / "broken")
                report = judged(folder, shop.source(family))
                shutil.rmtree(folder)
                if not all(grades := grade(fault, report)):
                    print(f"{family}, {bits or 'float'}, {fault.name}: {report.verdict}", flush=True)
                yield fault.name, grades


def calibrated_by_mlx_lm(source: Path, folder: Path, method: str, bits: int) -> None:
    import mlx.core as mx
    from mlx.optimizers import Adam
    from mlx_lm.quant import awq, dwq, gptq
    from mlx_lm.utils import load, quantize_model, save

    model, tokenizer, config = load(str(source), return_config=True)
    data = mx.array(tokenizer.encode(CALIBRATION)[: 16 * 128]).reshape(16, 128)
    if method == "AWQ":
        awq.awq_quantize(model, data, awq.AWQ_MODEL_CONFIGS[config["model_type"]], bits=bits, n_grid=5)
        config = awq.update_config(model, config)
    elif method == "GPTQ":
        model, config["quantization"] = gptq.gptq_quantize(model, data, bits, 64, bits, 64)
    else:
        teacher, rows = load(str(source))[0], [(row[:32], 0) for row in data.tolist()]
        model, config = quantize_model(model, config, 64, bits)
        optimizer = Adam(1e-4, bias_correction=True)
        dwq.dwq_quantize(
            model, lambda x, *_, **__: teacher(x), optimizer, rows, rows[:2], 2, 64, 0, mx.float32
        )
    save(folder, source, model, tokenizer, config)


def sound(shop: Workshop, family: str) -> Iterator[bool]:
    from mlx_lm.convert import convert as stock_convert

    source = shop.source(family)
    ours = [{"bits": bits} for bits in (2, 3, 4, 5, 6, 8)]
    ours += [{"mode": "mxfp4"}, {"mode": "nvfp4"}, {"dtype": "float16"}, {"bits": 4, "dtype": "bfloat16"}]
    (text := shop.root / "calibration.txt").write_text(CALIBRATION, encoding="utf-8")
    calibrated = {"method": "calibrated", "calibration": text}
    ours += [size | calibrated for size in ({"bits": 2}, {"bits": 4}, {"bpw": 6})]
    folders = {}
    for options in ours if family != "phi3_v" else ours[:10]:
        folder = shop.root / f"ours-{family}-{len(folders)}"
        folders[f"mlx-assay {options}"] = convert(source, folder, **options).folder
    if family != "phi3_v":
        # mlx-lm reads only the older RoPE keys, which real checkpoints have.
        older = shutil.copytree(source, shop.root / f"older-{family}")
        tiny.edit_json(older / "config.json", rope_theta=1e4, drop=["auto_map"])
        for bits in (2, 3, 4, 6, 8):
            folder = folders[f"mlx_lm.convert, {bits} bits"] = shop.root / f"stock-{family}-{bits}"
            with contextlib.redirect_stdout(io.StringIO()):
                stock_convert(str(older), str(folder), quantize=True, q_bits=bits)
        for method, bits in product(("AWQ", "GPTQ", "DWQ"), (2, 4)) if family == "qwen2" else ():
            folder = folders[f"mlx-lm's {method}, {bits} bits"] = shop.root / f"{method}-{bits}"
            with contextlib.redirect_stdout(io.StringIO()):
                calibrated_by_mlx_lm(older, folder, method, bits)
    sources = dict.fromkeys(folders, source)
    for index, options in enumerate([{"bits": 8}, {"bits": 3}, {"bits": 6}, {"dequantize": True}]):
        name, folder = f"our 4 bits converted again with {options}", shop.root / f"again-{family}-{index}"
        sources[name] = shop.sound(family, 4)
        folders[name] = convert(sources[name], folder, **options).folder
    for name, folder in folders.items():
        if not (report := judged(folder, sources[name])).conversion.passed:
            print(f"{family}, {name}: {report.verdict}", flush=True)
        yield report.conversion.passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="?", choices=("broken", "sound"))
    parser.add_argument("--families", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument(
        "--bits", nargs="+", type=int, default=[0, 4], help="of the broken folders; 0 is float"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        shop = Workshop(Path(root))
        if args.which != "sound":
            results = [result for family in args.families for result in broken(shop, family, args.bits)]
            failed, placed, named = map(sum, zip(*(grades for _, grades in results), strict=True))
            print(
                f"{len(results)} broken folders, {len(dict(results))} kinds of fault: {failed} failed, "
                f"{placed} at the right layer and module, {named} with the right cause"
            )
        if args.which != "broken":
            passed = [result for family in args.families for result in sound(shop, family)]
            print(f"{len(passed)} sound folders: {passed.count(False)} false conversion failures")


if __name__ == "__main__":
    main()
