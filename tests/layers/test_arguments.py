"""Bad arguments get an error that names the argument, the value and the cure."""

import math
from collections import UserList

import numpy as np
import pytest
import torch

import structdrop as sd
from structdrop import functional
from structdrop._core.spec import DROPOUT
from structdrop._ops import blocks
from structdrop._ops.method import Method
from tests.support.every_layer import KINDS
from tests.support.targets import assert_agrees

BLOCK_LAYERS = [
    (sd.ProbDropBlock, functional.prob_drop_block),
    (sd.DropBlock, functional.drop_block),
    (sd.BatchDropBlock, functional.batch_drop_block),
]
BAD_P = [
    (-0.1, ValueError, r"p=-0\.1 .* from 0 to 1"),
    (1.5, ValueError, r"p=1\.5 .* from 0 to 1"),
    (math.nan, ValueError, "p=nan .* from 0 to 1"),
    ("0.1", TypeError, r"p='0\.1' .* pass a float"),
    (True, TypeError, "p=True .* pass a float"),
]


@pytest.mark.parametrize(("module", "function"), [*BLOCK_LAYERS, (sd.Dropout, functional.dropout)])
@pytest.mark.parametrize(("p", "error", "message"), BAD_P)
def test_bad_p(module, function, p, error, message):
    layer = module(0.2)
    for attempt in (
        lambda: module(p),
        lambda: function(torch.ones(1, 1, 4, 4), p, training=False),
        lambda: setattr(layer, "p", p),
    ):
        with pytest.raises(error, match=message):
            attempt()
    assert layer.p == 0.2


@pytest.mark.parametrize(("module", "function"), BLOCK_LAYERS)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_size": 0}, ValueError, "block_size=0 .* use 1 or more"),
        ({"block_size": (3, -1)}, ValueError, r"block_size=\(3, -1\) .* use 1 or more"),
        ({"block_size": 2**63}, ValueError, "block_size=9223372036854775808 .* at most 65536"),
        ({"block_size": (4, 2**16 + 1)}, ValueError, r"block_size=\(4, 65537\) .* at most 65536"),
        ({"block_size": 2.5}, TypeError, r"block_size=2\.5 .* pass an int"),
        ({"block_size": ()}, ValueError, r"block_size=\(\) has 0 axes; give 1, 2 or 3"),
        (
            {"block_size": (2, 2, 2), "layout": "NCHW"},
            ValueError,
            r"block_size=\(2, 2, 2\) has 3 axes.* one int per axis",
        ),
        ({"rescale": "planes"}, ValueError, "rescale='planes' .* 'plane', 'batch', 'none'"),
        ({"rescale": "expected"}, ValueError, "rescale='expected' is not known"),
        ({"rate": "seeds"}, ValueError, "rate='seeds' .* 'fraction', 'seed'"),
        ({"layout": "nchw"}, ValueError, "layout='nchw' .* 'NCHW'"),
        ({"inplace": "no"}, TypeError, "inplace='no' .* True or False"),
        ({"blocksize": 3}, TypeError, "blocksize"),
    ],
)
def test_bad_option(module, function, options, error, message):
    with pytest.raises(error, match=message):
        module(**options)
    with pytest.raises(error, match=message):
        function(torch.ones(1, 1, 4, 4), training=False, **options)


@pytest.mark.parametrize("size", [2**16 + 1, 2**31, 2**63 - 1, 2**63, 10**30])
def test_no_way_in_takes_a_block_that_is_too_large(size):
    x, layer = torch.ones(2, 8, 8, 8), sd.ProbDropBlock(layout=sd.Tokens())
    layer.block_size = size
    attempts = [
        lambda: layer(x[0]),
        lambda: sd.compat.dropblock.DropBlock2D(0.1, size)(x),
        lambda: sd.compat.timm.DropBlock2d(0.1, size)(x),
    ]
    if size < 2**63:  # as an exported program calls it; torch itself refuses the others
        method = Method(DROPOUT._replace(salient=True, causal=True, block=(size,)), sd.Tokens(), None)
        key = torch.tensor(0)
        attempts += [lambda: blocks.operator(x[0], None, key, 0.1, None, **method.as_keywords())]
    for attempt in attempts:
        with pytest.raises(ValueError, match=r"block_size=.* at most 65536"):
            attempt()


@pytest.mark.parametrize("layout", [sd.Tokens(2), sd.AttentionMap(), "NCL", "NCHW"], ids=repr)
def test_the_largest_block(on_native_or_gpu, layout):
    x = on_native_or_gpu.randn(*(2, 4, 40, 40)[: 3 if layout in (sd.Tokens(2), "NCL") else 4])
    assert_agrees(sd.ProbDropBlock(0.5, 2**16, layout=layout), x)


def test_the_largest_prefix(on_native_or_gpu):
    x = on_native_or_gpu.randn(2, 5, 8)
    assert torch.equal(sd.AttentionDropout(8, 0.5, prefix=2**63 - 1).to(x.device)(x), x)


def test_bad_share():
    with pytest.raises(ValueError, match=r"share='none' .* 'channels', 'batch'"):
        sd.BatchDropBlock(share="none")


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.ones(1, 1, 4, 4, dtype=torch.int64), {}, TypeError, r"x has dtype torch\.int64; convert it"),
        (torch.ones(2, 3, 4), {}, ValueError, r"\(2, 3, 4\) is ambiguous .* layout='NCL'"),
        (torch.ones(2, 3), {}, ValueError, r"x has shape \(2, 3\); pass \(N, C, H, W\)"),
        (
            torch.ones(2, 3, 4),
            {"layout": "NHWC"},
            ValueError,
            r"layout='NHWC' needs 4 axes, but x has shape \(2, 3, 4\)",
        ),
        (
            torch.ones(1, 1, 4, 4),
            {"block_size": (2, 2, 2)},
            ValueError,
            "has 3 axes, but a map in layout 'NCHW' has 2",
        ),
        (torch.ones(1, 1, 4, 4).to_sparse(), {}, TypeError, "sparse .* pass a dense one"),
        (np.ones((1, 1, 4, 4)), {}, TypeError, "x is a ndarray; pass a tensor"),
    ],
)
def test_bad_input(x, options, error, message):
    layer = sd.ProbDropBlock(**options)
    with pytest.raises(error, match=message):
        layer(x)
    if isinstance(x, torch.Tensor):
        assert layer.eval()(x) is x
    else:
        with pytest.raises(error, match=message):
            layer.eval()(x)


@pytest.mark.filterwarnings("ignore:.*quantized")
@pytest.mark.parametrize("name", KINDS)
def test_an_eval_layer_refuses_no_tensor(name):
    quantised = torch.quantize_per_tensor(torch.ones(2, 8, 4, 4), 0.1, 0, torch.quint8)
    for x in (quantised, torch.ones(3, dtype=torch.int64)):
        assert KINDS[name].make().eval()(x) is x


@pytest.mark.parametrize("sides", [UserList([2, 3]), range(2, 4), torch.Size([2, 3])], ids=type)
def test_sizes_are_any_sequence_of_ints(sides):
    x = torch.ones(2, 8, 6, 7)
    results = [
        functional.drop_block(x, 0.3, each, generator=torch.Generator().manual_seed(0))
        for each in (sides, (2, 3))
    ]
    assert torch.equal(*results)
    assert sd.TokenGrid(sides) == sd.TokenGrid((2, 3))


@pytest.mark.parametrize("hidden", [-math.inf, -1e4, 0.0])
@pytest.mark.parametrize("layer", [sd.DropBlock(layout=sd.Tokens()), sd.AttentionDropout(4)], ids=type)
def test_an_additive_mask(layer, hidden):
    with pytest.raises(ValueError, match=r"additive mask .* attention_mask == 0"):
        layer(torch.ones(1, 3, 4), torch.tensor([[0, 0, hidden]]))


def test_numpy_numbers_and_lists_serve():
    layer = sd.DropBlock(np.float32(0.5), [np.int64(2), 3])
    assert type(layer.p) is float
    assert (layer(torch.ones(1, 4, 8, 8)) == 0).any()


def test_inplace_refuses_overlapping_windows():
    with pytest.raises(RuntimeError, match="overlapping"):
        sd.Dropout(inplace=True)(torch.ones(20).unfold(0, 8, 2))


def test_inplace_refuses_before_it_writes():
    leaf = torch.ones(2, 2, 8, 8, requires_grad=True)
    for x, message in [
        (leaf, "leaf"),
        (leaf[:1], "leaf"),
        (leaf.detach()[:1].expand(2, -1, -1, -1), "expanded"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            sd.DropBlock(0.5, inplace=True)(x)
    assert (leaf == 1).all()
