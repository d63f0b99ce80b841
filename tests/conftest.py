import ast
import os
import tempfile
import threading

import pytest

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
from tests import chance  # noqa: E402
from tests.hub import hub  # noqa: E402, F401


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="draw other weights and inputs for the tests")
    parser.addoption("--nudge", action="store_true", help="move drawn weights and inputs by their last bit")


def pytest_configure(config):
    chance.SEED, chance.NUDGE = config.getoption("seed"), config.getoption("nudge")
    config.addinivalue_line("markers", "advice: `verify` tries other widths, which other tests go without")


@pytest.fixture(autouse=True)
def advice_where_it_is_tested(request, monkeypatch):
    if not request.node.get_closest_marker("advice"):
        monkeypatch.setattr("mlx_assay.verify.checks.loss.advise", lambda *_: ([], []))


@pytest.fixture(autouse=True, scope="session")
def only_the_main_thread_parses():
    """Two threads in `ast.parse`, which `np.load` calls, fail once in a while before Python 3.11.8."""
    parse = ast.parse

    def checked(*arguments, **keywords):
        assert threading.current_thread() is threading.main_thread(), "see CPython issue 106905"
        return parse(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ast, "parse", checked)
        yield


@pytest.fixture
def same_codes(monkeypatch):
    """For a test that compares two computations on quantized caches."""
    monkeypatch.setattr("mlx.core.quantize", chance.SameCodes())
