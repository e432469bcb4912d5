"""The modules, as parts of a model."""

import copy
import io

import pytest
import torch
from torch import nn

import structdrop as sd
from structdrop import functional

PAIRS = {
    sd.ProbDropBlock: functional.prob_drop_block,
    sd.DropBlock: functional.drop_block,
    sd.BatchDropBlock: functional.batch_drop_block,
    sd.Dropout: functional.dropout,
}
every_module = pytest.mark.parametrize("module", PAIRS)


def seeded(layer, x):
    torch.manual_seed(1)
    return layer(x)


@every_module
def test_a_module_and_its_function_have_the_same_defaults(module):
    x = torch.randn(8, 8, 12, 12)
    assert torch.equal(seeded(module(), x), seeded(PAIRS[module], x))


@every_module
def test_eval_mode_and_p_of_zero_return_the_input_and_draw_nothing(module):
    x = torch.randn(2, 3, 8, 8)
    state = torch.get_rng_state()
    assert module().eval()(x) is x
    assert module(0)(x) is x
    assert PAIRS[module](x, training=False) is x
    assert torch.equal(torch.get_rng_state(), state)


@every_module
def test_p_survives_a_change_of_dtype_or_device_and_is_no_state(module):
    layer = module(0.123).bfloat16().to("meta").to_empty(device="cpu")
    assert layer.p == 0.123
    assert not layer.state_dict()


@every_module
def test_copies_and_pickles_drop_alike(module):
    layer, x, file = module(0.3), torch.randn(4, 3, 8, 8), io.BytesIO()
    torch.save(layer, file)
    for twin in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(seeded(twin, x), seeded(layer, x))
        twin.p = 0.9
        assert layer.p == 0.3


def test_options_can_be_changed_later():
    layer, x = sd.DropBlock(0.3), torch.randn(4, 3, 8, 8)
    layer.block_size, layer.rescale = 2, "none"
    assert torch.equal(seeded(layer, x), seeded(sd.DropBlock(0.3, 2, rescale="none"), x))


def test_a_generator_stands_in_for_torchs_own():
    x, state = torch.ones(4, 3, 8, 8), torch.get_rng_state()
    generator = torch.Generator().manual_seed(5)
    first, second = (functional.drop_block(x, 0.3, generator=generator) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(functional.drop_block(x, 0.3, generator=generator.manual_seed(5)), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_repr():
    assert repr(nn.Sequential(sd.Dropout(), sd.BatchDropBlock(0.2, (3, 1)))).splitlines()[1:3] == [
        "  (0): Dropout(p=0.5, inplace=False)",
        "  (1): BatchDropBlock(p=0.2, block_size=(3, 1), layout=None, rate='fraction', rescale='batch', "
        "inplace=False, share='channels')",
    ]
