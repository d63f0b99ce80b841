import os
import tempfile

# Tests run in two processes, and thread pools that spin slow each other tenfold.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tests reach no host but the ones that they start, and leave the user's caches alone.
_caches = tempfile.TemporaryDirectory(prefix="mlx-assay-tests-")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"
os.environ["HF_HOME"] = f"{_caches.name}/huggingface"
os.environ["XDG_CACHE_HOME"] = _caches.name

import mlx_assay  # noqa: E402, F401  (before mlx.core, for the tuned BLAS)
from tests.hub import hub  # noqa: E402, F401
