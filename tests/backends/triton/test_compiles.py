"""The Triton kernels, compiled for real GPUs by Triton's own launcher, with none at hand."""

import itertools
import random
from functools import partial

import pytest
import torch

import structdrop as sd
from bench.memory import peak_bytes
from tests.support.samples import PATHS, path_input
from tools.offline.triton_kernels import compile_launches, compiling_nothing

KERNELS = {"whole_layer", "partial_mean", "seed", "dilate", "scale", "apply"}
KERNELS |= {"strip", "apply_planar", "apply_interleaved", "padding", "copy_tokens", "choose_tokens"}
ONE_LAUNCH = ["7x7", "14x14", "28x28", "56x56", "64x64, two passes an axis", "ragged"]
OTHERS = ["uniform", "mask for a sample", "dropout", "tiled volume"]
TOKENS = ["padded heads", "padded attention", "attention dropout"]


def both_ways(layer, x, *arguments):
    return torch.autograd.grad(layer(x.requires_grad_(), *arguments), x, x)


@pytest.mark.slow
def test_every_kernel_compiles_for_sm80_with_no_spills_and_small_maps_take_one_launch():
    """test_branches.py compiles them for sm_90."""
    seen = set()
    for index, name in enumerate(ONE_LAUNCH + OTHERS + TOKENS):
        # Compiling is slow, so the memory formats take turns.
        interleaved = name not in TOKENS and index % 2 == 1
        layer, shape, dtype = PATHS[name]
        x = path_input(shape, dtype, "cpu", interleaved)
        call = partial(compile_launches, partial(both_ways, layer, x), 80)
        launches = call()
        assert [each.name for each in launches if each.resources().stack] == [], name
        seen |= {each.name.removesuffix("_kernel") for each in launches}
        if name in ONE_LAUNCH:
            backward = "apply_interleaved_kernel" if interleaved else "apply_planar_kernel"
            tuned = ["strip_kernel", backward]
            general = ["whole_layer_kernel", "apply_kernel"]
            assert [each.name for each in launches] == (general if name == "ragged" else tuned), name
            # The output and the gradient, and then only the mask and the scales: no temporary, and no copy.
            assert peak_bytes(call, "cpu") < 2.15 * x.nbytes, name
    assert seen == KERNELS


@pytest.mark.parametrize(
    "layer",
    [
        sd.ProbDropBlock(layout=sd.Tokens(), causal=False),
        sd.ProbDropBlock(layout=sd.Tokens(12), causal=False),
        sd.DropBlock(layout=sd.Tokens()),
        sd.ProbDropBlock(layout=sd.AttentionMap()),
        sd.ProbDropBlock(layout=sd.AttentionMap(), causal=False),
        sd.BatchDropBlock(layout=sd.AttentionMap()),
        sd.ProbDropBlock(layout="NCL"),
        sd.AttentionDropout(768),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_all_lengths_up_to_512_take_a_dozen_compilations_at_most(layer):
    layout = getattr(layer, "layout", None)
    with compiling_nothing() as kernels:
        for tokens in range(1, 513):
            shapes = {sd.AttentionMap(): (2, 4, tokens, tokens), "NCL": (2, 64, tokens)}
            shape = shapes.get(layout, (2, tokens, 768))
            both_ways(layer, torch.empty(shape, dtype=torch.bfloat16), torch.ones(2, tokens))
    assert 0 < len(kernels) <= 12


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("heads", [1, 12])
def test_causal_tokens_take_one_compilation_each_way_for_all_lengths(heads, padded):
    layer = sd.ProbDropBlock(layout=sd.Tokens(heads))
    with compiling_nothing() as kernels:
        for samples, tokens in itertools.product((1, 2, 16), (1, 2, 7, 16, 33, 512, 1000)):
            x = torch.empty(samples, tokens, 768, dtype=torch.bfloat16)
            # Backward takes a batch of one row for a map of one plane, which has a kernel of its own.
            run = partial(both_ways, layer) if samples * tokens * heads > 1 else layer
            run(x, torch.ones(samples, tokens) if padded else None)
    assert len(kernels) == 2


def stages(layer, height, width, format):
    for stage in range(4):
        shape = (2, 256 << stage, height >> (stage + 2), width >> (stage + 2))
        both_ways(layer, torch.empty(shape, dtype=torch.bfloat16, memory_format=format))


both_formats = pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)


@both_formats
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", [sd.ProbDropBlock, sd.DropBlock])
def test_a_hundred_image_sizes_take_two_dozen_compilations_at_most(kind, seed, format):
    sizes = list(itertools.product(range(320, 801, 32), range(320, 1345, 32)))
    with compiling_nothing() as kernels:
        for height, width in random.Random(seed).sample(sizes, 100):
            stages(kind(), height, width, format)
    assert 0 < len(kernels) <= 24


@both_formats
def test_fixed_sizes_get_the_kernels_that_each_would_get_alone(format):
    """A feature pyramid has as many channels at each of its sizes."""

    def kernels_for(*maps):
        with compiling_nothing() as kernels:
            for map in maps * 2:
                both_ways(sd.ProbDropBlock(), torch.empty(2, 256, *map, memory_format=format))
        return kernels

    pyramid = [(50, 84), (25, 42), (13, 21), (7, 11)]
    assert kernels_for(*pyramid) == set().union(*map(kernels_for, pyramid))
    close = [(25, 42), (25, 36)]
    alone = set().union(*map(kernels_for, close))
    assert kernels_for(*close) != alone
    torch.use_deterministic_algorithms(True)
    try:
        assert kernels_for(*close) == alone
    finally:
        torch.use_deterministic_algorithms(False)
