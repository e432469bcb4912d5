import gc
import os

# Workers share the cores, and OpenMP threads that spin while they wait would slow them tenfold.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OMP_NUM_THREADS"] = "2"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report their use

import pytest
import torch

from tests.support import targets
from tests.support.memory import taking_turns


def pytest_collection_finish():
    """The compilers set off many collections, which need not walk the imports."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def gigabytes(tmp_path_factory):
    """Tests that ask for this take turns, however they are shared among the workers."""
    with taking_turns(tmp_path_factory.getbasetemp().parent / "gigabytes.lock"):
        yield


def _target_fixture(wanted):
    @pytest.fixture(params=[targets.parameter(name) for name, each in targets.ALL.items() if wanted(each)])
    def fixture(request):
        with targets.ALL[request.param].active() as target:
            yield target

    return fixture


on = _target_fixture(lambda target: True)
on_kernels = _target_fixture(lambda target: target.backend != "reference")
on_hardware = _target_fixture(lambda target: not target.emulated)
on_gpu = _target_fixture(lambda target: target.device == "cuda")
# For tests of many shapes or options, each of which Triton would take seconds to compile. Its PTX has cases
# and a sweep of its own for those, in test_branches.py.
on_all_but_ptx = _target_fixture(lambda target: (target.backend, target.device) != ("triton", "cpu"))
on_native_or_gpu = _target_fixture(
    lambda target: target.backend != "reference" and (target.backend, target.device) != ("triton", "cpu")
)
