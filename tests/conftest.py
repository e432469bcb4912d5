import gc
import os

# Workers share the cores, and OpenMP threads that spin while they wait would slow them tenfold.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OMP_NUM_THREADS"] = "2"

import pytest
import torch

# Triton reads this when a kernel is defined, so it comes before anything that imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from . import targets


def pytest_collection_finish():
    """Triton's interpreter and torch's compiler set off many collections, which need not walk the imports."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _target_fixture(names):
    @pytest.fixture(params=[targets.parameter(name) for name in names])
    def fixture(request):
        with targets.ALL[request.param].active() as target:
            yield target

    return fixture


# Every backend in every way that it can run; all but the reference; all that are not emulated; the GPU's.
on = _target_fixture(targets.ALL)
on_kernels = _target_fixture(name for name, target in targets.ALL.items() if target.backend != "reference")
on_hardware = _target_fixture(name for name, target in targets.ALL.items() if not target.emulated)
on_gpu = _target_fixture(name for name, target in targets.ALL.items() if target.device == "cuda")
