"""Every branch by which launches are chosen has a case, and every case agrees with the reference."""

import re
import shutil
from collections import defaultdict
from functools import cache
from unittest import mock

import pytest
import torch

from structdrop import ProbDropBlock, TokenGrid
from structdrop._backends.triton.general import tuning
from structdrop._backends.triton.strips import launch, plan
from structdrop._commands.attention_cases import ATTENTION_CASES
from structdrop._commands.cases import cases
from structdrop._commands.comparison import compare
from tests.backends.triton import branches, sweep
from tests.support.processes import ROOT, python
from tools import ptx
from tools.offline import driver
from tools.offline.triton_kernels import compiling_nothing

CASES = list(cases())
FAR = [case for case in CASES if case.name == "64-bit offsets"]
CPU = torch.device("cpu")
PADDED_ATTENTION = next(case for case in CASES if case.name == "attention")
FIRST_STAGE = next(case for case in CASES if "56x56, bfloat16, channels_last, add_relu" in str(case))
# To need 64-bit offsets, these would take too much memory.
TOO_FAR = [PADDED_ATTENTION]
TOO_FAR += [case for case in CASES if case.name == "a large map" and case.arrange.__name__ == "channels_last"]
TOO_FAR += [
    case
    for case in CASES
    if case.name in ("causal attention", "causal, very long rows", "long signals")
    and case.dtype == torch.bfloat16
]


def kind_of(case):
    """The element size, and the order of the frame."""
    x = case.arrange(torch.empty(case.shape, dtype=case.dtype, device="meta"))
    layer = case.layer()
    layout = type(getattr(layer, "layout", None)).__name__
    causal = isinstance(layer, ProbDropBlock) and layer._request(x).spec.causal
    if causal or case.padded or layout in ("Tokens", "AttentionMap") or hasattr(layer, "weight"):
        return x.itemsize, "sequence"
    return x.itemsize, "interleaved" if layout == "TokenGrid" or x.stride(1) == 1 else "planar"


@cache
def ways_taken():
    taken = defaultdict(set)
    for case in CASES:
        taken[kind_of(case)] |= branches.ways_of(case)
    return taken


@pytest.mark.slow
def test_the_cases_take_every_branch_both_ways():
    with mock.patch.object(tuning, "FAR", 0):
        taken = set().union(*map(branches.ways_of, [*TOO_FAR, CASES[0]]))
    with mock.patch.object(launch, "_OLDEST", 1000):
        taken |= branches.ways_of(CASES[0])
    with mock.patch.dict(driver.SHARED_BYTES, dict.fromkeys(driver.SHARED_BYTES, driver.SHARED_BYTES[86])):
        taken |= branches.ways_of(FIRST_STAGE)
    with (
        mock.patch.object(launch, "_kernel", return_value="Gluon does not import."),
        mock.patch.object(launch, "_refuse"),
    ):
        taken |= branches.ways_of(CASES[0])
    for name in ("bands", "signals"):
        taken |= branches.ways_of(next(case for case in CASES if case.name == name), as_if_huge=True)
    taken |= branches.ways_of(next(case for case in ATTENTION_CASES if case.name == "a mask for each sample"))
    taken = taken.union(*ways_taken().values())
    assert len(taken) > 100
    assert sorted(branches.every_way() - taken) == []


@pytest.mark.slow
def test_no_random_input_takes_a_branch_that_the_cases_of_its_element_size_and_order_do_not():
    missed = {}
    for case in map(sweep.random_case, range(300)):
        # Any other strides are copied to these, and a map with one channel or one element is in both orders.
        if case.arrange.__name__ in ("contiguous", "channels_last") and 1 not in case.shape[1:]:
            for way in branches.ways_of(case) - ways_taken()[kind_of(case)]:
                missed.setdefault((way, kind_of(case)), str(case))
    assert missed == {}


@pytest.mark.parametrize("case", [each for each in CASES if each not in FAR], ids=str)
def test_case(on_kernels, case):
    compare(case, on_kernels.backend, torch.device(on_kernels.device))


@pytest.mark.slow
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("case", FAR, ids=str)
def test_far_case(on_kernels, case):
    compare(case, on_kernels.backend, torch.device(on_kernels.device))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [each for each in CASES if each.dtype == torch.bfloat16 and each not in FAR], ids=str
)
def test_case_with_threads_in_reverse_and_no_spills(case):
    with ptx.running("reverse") as launches:
        compare(case, "triton", CPU)
    assert {each.spilled_bytes for each in launches} == {0}


@pytest.mark.slow
@pytest.mark.parametrize("case", TOO_FAR, ids=str)
def test_with_64_bit_offsets_forced(case):
    with mock.patch.object(tuning, "FAR", 0), ptx.running():
        compare(case, "triton", CPU)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "side", "kernel"),
    [
        (75, 28, "whole_layer_kernel"),
        (80, 56, "strip_kernel"),
        (86, 28, "strip_kernel"),
        (86, 56, "whole_layer_kernel"),
        (120, 48, "strip_kernel"),
    ],
)
def test_a_gpu_with_less_shared_memory_gets_a_kernel_that_fits(capability, side, kernel):
    case = FIRST_STAGE._replace(shape=(1, 32, side, side), dtype=torch.float16)
    with ptx.running(capability=capability) as launches:
        compare(case, "triton", CPU)
    assert launches[0].name == kernel


@pytest.mark.slow
def test_the_prefetch_changes_no_result():
    with mock.patch.object(plan, "TUNING", plan.Tuning(prefetch=1, prefetch_residual=True)), ptx.running():
        compare(FIRST_STAGE._replace(shape=(2, 64, 14, 14)), "triton", CPU)


@pytest.mark.parametrize(
    ("layer", "shape", "forward", "backward"),
    [
        (ProbDropBlock(), (2, 4, 80, 80), ["strip_kernel"], "apply_planar_kernel"),
        (ProbDropBlock(), (2, 4, 160, 160), ["strip_kernel"], "apply_planar_kernel"),
        (ProbDropBlock(), (1, 4, 512, 512), ["band_mean_kernel", "band_mask_kernel"], "apply_planar_kernel"),
        (ProbDropBlock(layout=TokenGrid(14, 1)), (2, 197, 64), ["strip_kernel"], "apply_interleaved_kernel"),
    ],
)
def test_large_planes_and_grids_get_the_tuned_kernels(layer, shape, forward, backward):
    x = torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
    with compiling_nothing() as kernels:
        torch.autograd.grad(layer(x), x, x)
    assert sorted(name for name, _ in kernels) == sorted([*forward, backward])


def test_the_commonest_case_as_compiled():
    assert str(CASES[0]) == "ResNet's stage: 2x64x7x7, bfloat16, channels_last"
    with ptx.running() as launches:
        compare(CASES[0], "triton", CPU)
    assert [each.name for each in launches] == ["strip_kernel", "apply_interleaved_kernel"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_case_as_compiled(seed):
    sweep.run(seed)


CHECK = """
import sys, torch
from unittest import mock
from structdrop._commands import cases, check
from tools import ptx
chosen = [case for case in cases.cases() if str(case).startswith(sys.argv[1])][:1]
with ptx.running(), mock.patch.multiple(check, cases=lambda: chosen, ATTENTION_CASES=[]):
    print(check._first_fault("triton", torch.device("cpu")))
"""

BYTE = "4 * ((group >> 2) * STRIP.planes + plane)"
ANOTHER_PLANES_BYTE = "4 * ((group >> 2) * STRIP.planes + (plane ^ 4))"
BARRIER = "tl.debug_barrier()"


def check_after(tmp_path, file, change, case):
    """What `check` says of one case, on a copy of the package with one kernel's file changed."""
    shutil.copytree(ROOT / "structdrop", tmp_path / "structdrop")
    (path,) = (tmp_path / "structdrop/_backends/triton").rglob(file)
    path.write_text(change(path.read_text()))
    return python("-c", CHECK, case, cwd=tmp_path)[0]


@pytest.mark.slow
def test_check_fails_if_seeds_land_in_another_planes_mask(tmp_path):
    said = check_after(
        tmp_path, "shared.py", lambda text: text.replace(BYTE, ANOTHER_PLANES_BYTE), "a small map"
    )
    assert "Mismatched elements" in said


# Each barrier, by its file and its place there, and a case that has a race without it.
NEEDED_BARRIERS = [
    *(("bits.py", number, "changing sizes, even") for number in range(3)),
    *(("kernels.py", number, "ResNet's stage: 2x64x28x28") for number in range(4)),
    ("kernels.py", 4, "ResNet's stage: 2x64x14x14, bfloat16, contiguous, branch"),
    ("kernels.py", 5, "ResNet's stage: 2x64x28x28, bfloat16, channels_last, branch"),
    ("shared.py", 0, "ResNet's stage: 2x64x28x28"),
    ("planar.py", 0, "one plane for a program: 1x8x160x128, bfloat16, contiguous"),
    *(("bands.py", number, "bands: 2x24x100x84") for number in range(5)),
    ("steps.py", 0, "threads to spare"),
    ("tokens.py", 0, "Attention Dropout"),
]
# No case has a race without this one, as the sums before it lead to barriers. Triton may drop those.
COVERED_BARRIERS = [("tokens.py", 1)]


def test_every_barrier_is_accounted_for():
    files = (ROOT / "structdrop/_backends/triton").rglob("*.py")
    found = [(path.name, number) for path in files for number in range(path.read_text().count(BARRIER))]
    assert sorted(found) == sorted(each[:2] for each in NEEDED_BARRIERS + COVERED_BARRIERS)


@pytest.mark.slow
@pytest.mark.parametrize(("file", "number", "case"), NEEDED_BARRIERS)
def test_check_fails_if_a_barrier_is_removed(tmp_path, file, number, case):
    def without_it(text):
        pieces = text.split(BARRIER)
        return BARRIER.join(pieces[: number + 1]) + "pass" + BARRIER.join(pieces[number + 1 :])

    assert "race" in check_after(tmp_path, file, without_it, case)


def test_only_the_pointer_to_a_whole_tensor_is_cast():
    kernels = "".join(path.read_text() for path in ROOT.glob("structdrop/_backends/triton/general/*.py"))
    cast = re.findall(r"(\S*)\.to\(tl\.pointer_type", kernels)
    assert len(cast) == kernels.count("pointer_type") > 0
    assert all(re.fullmatch(r"\w+_ptr", each) for each in cast)


INTERPRETED = """
import torch
from structdrop._commands import cases, comparison
names = ("a small map", "a mask for the batch", "blocks of 1, in place", "heads")
names += ("causal heads", "causal tokens", "causal attention", "causal, tall blocks", "signals")
for case in cases.cases():
    if case.name in names and case.dtype == torch.float32:
        comparison.compare(case._replace(shape=(1, *case.shape[1:])), "triton", torch.device("cpu"))
        print(case.name)
"""


@pytest.mark.slow
def test_tritons_interpreter_still_runs_the_kernels():
    assert len(python("-c", INTERPRETED, TRITON_INTERPRET=1)[0].splitlines()) == 12
