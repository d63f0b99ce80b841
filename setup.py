import sys

from setuptools import Extension, setup

extensions = [
    Extension(
        "mlx_assay.quantize._affine",
        ["mlx_assay/quantize/_affine.c"],
        # A fused multiply-add rounds once where mx.quantize rounds twice.
        extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"],
    ),
    Extension("mlx_assay.models._packed", ["mlx_assay/models/_packed.c"], extra_compile_args=["-O3"]),
]
if sys.platform == "linux":
    extensions.append(
        Extension("mlx_assay.upstream._cblas", ["mlx_assay/upstream/_cblas.c"], libraries=["dl"])
    )

setup(ext_modules=extensions)
