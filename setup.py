"""The C kernels. Each is optional: mlx_assay/kernels.py says what runs in place of one that did not build."""

import os
import sys
import sysconfig

from setuptools import Extension, setup

# A free-threaded Python has no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def kernel(name: str, *flags: str, libraries: tuple[str, ...] = ()) -> Extension:
    return Extension(
        f"mlx_assay.{name}",
        [f"mlx_assay/{name.replace('.', '/')}.c"],
        # These follow the user's CFLAGS, and so overrule them.
        extra_compile_args=["-O3", "-fno-fast-math", *flags],
        libraries=list(libraries),
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
        py_limited_api=STABLE_ABI,
        # A wheel that is built for others must not lack a kernel.
        optional="CIBUILDWHEEL" not in os.environ,
    )


kernels = [
    kernel(f"quantize.{name}", "-fno-math-errno", "-fno-trapping-math") for name in ("_affine", "_grids")
]
kernels.append(kernel("models._packed"))
if sys.platform == "linux":
    kernels.append(kernel("upstream._cblas", libraries=("dl",)))

setup(ext_modules=kernels, options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {})
