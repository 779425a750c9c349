import collections
import gc
import os
import random
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel processes, on tiny tensors

import jax
import jaxtyping
import numpy as np
import pytest

if sys.version_info < (3, 15):  # there jaxtyping's hook cannot import anything yet
    jaxtyping.install_import_hook("fusedops.kernels", "shapes.checked")

from fusedops.kernels.native import library

gc.set_threshold(50_000, 20, 50)  # with three frameworks imported, a full collection takes seconds

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="use XLA's optimisations and the default precision")
    parser.addoption("--cases", type=int, help="run at most this many random cases of each test")
    parser.addoption("--seed", default="", help="any text, which decides those cases")


@pytest.hookimpl(trylast=True)  # after `-m` and `-k` have chosen
def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("--cases")) is None:
        return
    tests = collections.defaultdict(list)
    for item in random.Random(config.getoption("--seed")).sample(items, len(items)):
        tests[item.nodeid.partition("[")[0]].append(item)
    left_out = {item for cases in tests.values() for item in cases[most:]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    """Compiling is most of a test's time, so by default it is made as quick as it can be."""
    is_optimized = config.getoption("--optimized")
    if not is_optimized or jax.default_backend() != "cpu":  # an accelerator's default is too coarse for our tolerances
        jax.config.update("jax_default_matmul_precision", "highest")
    if is_optimized:
        return
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # the older code generator, which later versions lack, is three times as fast
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def paddle():
    paddle = pytest.importorskip("paddle")
    from converters.frontends.paddle.patches import safe_export

    paddle.set_device("cpu")
    paddle.seed(0)
    with safe_export():  # many tests have Paddle write the files that they convert
        yield paddle


@pytest.fixture(params=["xla", *(f"native-{name}" for name in library.instruction_sets())])
def back_end(request, monkeypatch):
    """Each tuned back end for a CPU, and the native one on each instruction set that this machine has."""
    implementation, _, instruction_set = request.param.partition("-")
    monkeypatch.setenv("FUSEDOPS_INSTRUCTION_SET", instruction_set)
    with jax.default_device(jax.devices("cpu")[0]):
        yield implementation
