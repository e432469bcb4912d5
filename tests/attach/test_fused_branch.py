"""`attach(where="branch")`: which blocks are fused, and that nothing but time tells."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
from recipes.image_models import ResidualBlock
from torch import nn
from torchvision.models.resnet import BasicBlock

import structdrop as sd
from bench.memory import is_not_among, saved_bytes
from tests.attach.test_fused import assert_identical, assert_same_step, blocks, both, fused_sites, small, step

on_branches = partial(both, where="branch")


def fused_calls(model, shape=(2, 4, 6, 6)):
    """How many a training step really makes."""
    output = copy.deepcopy(model)(torch.randn(shape))  # in torch 2.11, only this keeps the nodes alive
    nodes, found = [output.grad_fn], set()
    while nodes:
        found.add(node := nodes.pop())
        nodes += [each for each, _ in node.next_functions if each is not None and each not in found]
    return sum(node.name() == "DropAddReluBackward" for node in found)


@pytest.mark.parametrize(
    ("build", "sites"),
    [
        (partial(small, "torchvision", "resnet18"), 8),
        (partial(small, "timm", "resnet14t"), 4),
        (partial(small, "timm", "resnet14t", drop_path_rate=0.2), 1),  # only the first has no DropPath
        pytest.param(partial(small, "torchvision", "regnet_y_400mf"), 16, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "seresnet18"), 8, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "regnety_002"), 13, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "resnest14d"), 4, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "res2net50_26w_4s"), 16, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "convnext_atto"), 0, marks=pytest.mark.slow),
    ],
    ids=lambda value: "-".join(value.args) if isinstance(value, partial) else str(value),
)
def test_resnets_and_their_kin(build, sites):
    model, shape = build(), (2, 3, 64, 64)
    planned = sd.plan(model, sd.ProbDropBlock(0.3, 2), where="branch")
    fused, unfused = on_branches(model)
    assert fused_sites(fused) == fused_calls(fused, shape) == sites
    assert str(planned).count("yes") == str(sd.plan(fused)).count("yes") == sites
    assert_same_step(fused, unfused, shape)


@pytest.mark.parametrize("kind", [sd.ProbDropBlock, sd.DropBlock, sd.BatchDropBlock, sd.Dropout])
def test_every_layer_under_autocast(kind):
    fused, unfused = on_branches(blocks(ResidualBlock(4, 4, 1)), kind(0.3))
    with torch.autocast("cpu", torch.bfloat16):
        assert fused_calls(fused) == 2
        assert_same_step(fused, unfused)


@pytest.mark.slow
def test_resnet50_keeps_little_more_for_backward_than_with_no_layer():
    plain, x = torchvision.models.resnet50(), torch.randn(2, 3, 224, 224)
    models = plain, on_branches(plain)[0]
    alone, fused = (saved_bytes(partial(each, x), is_not_among(each.parameters())) for each in models)
    assert fused < 1.02 * alone


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Sequential(nn.Tanh(), nn.Conv2d(4, 4, 1)))
        self.skip, self.seen, self.flag = nn.Identity(), None, False


class OneLine(Block):
    def forward(self, x):
        return F.relu(self.skip(x) + self.body(x))


class ThroughAnIdentity(Block):
    def forward(self, x, *, gain=2):
        y = self.body(x)
        y = self.skip(y)
        y.add_(gain * x)
        return y.relu_()


class Sometimes(Block):
    def forward(self, x):
        y = self.body(x)
        if self.flag:
            y *= 2
            if self.training:
                return y
        return torch.relu(y + x)


class Unlike(Block):
    def forward(self, x):
        y = self.body(x)
        y += x.double().mean((2, 3), keepdim=True) if self.flag else x
        return F.relu(y)


class CalledTwice(Block):
    def forward(self, x):
        y = self.body(self.body(x))
        return F.relu(y + x)


class ReadsIt(Block):
    def forward(self, x):
        y = self.body(x)
        match y.dtype:
            case x.dtype:
                self.seen = [y.sum().item() for _ in range(2)]
        return F.relu(y + x)


class ReadsItInAPattern(Block):
    def forward(self, x):
        y = self.body(x)
        match x.dtype:
            case y.dtype:
                self.seen = 1
        return F.relu(y + x)


class ReadsItWithoutGradients(Block):
    def forward(self, x):
        y = self.body(x)
        with torch.inference_mode() if self.flag else torch.no_grad():
            self.seen = y.sum().item()
        return F.relu(y + x)


class ChangesItInAClosure(Block):
    def forward(self, x):
        def double():
            y.mul_(2)

        y = self.body(x)
        double()
        return F.relu(y + x)


class OverwritesTheShortcut(Block):
    def forward(self, x):
        self.seen = skip = x.clone()
        skip += self.body(x)
        return F.relu(skip)


@pytest.mark.parametrize(
    ("kind", "sites"),
    [
        *((kind, 2) for kind in (OneLine, ThroughAnIdentity, Sometimes, Unlike, CalledTwice)),
        *(
            (kind, 0)
            for kind in (ReadsIt, ReadsItWithoutGradients, ChangesItInAClosure, OverwritesTheShortcut)
        ),
        (ReadsItInAPattern, 0),
    ],
)
def test_a_users_own_block(kind, sites):
    fused, unfused = both(blocks(kind()), after=["1.body", "2.body"])
    assert fused_sites(fused) == fused_calls(fused) == sites
    for flag in (False, True):
        fused[1].flag = unfused[1].flag = flag
        assert_same_step(fused, unfused)
        assert_identical(fused[1].seen, unfused[1].seen)


def _doubling(module, inputs, output):
    return output * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.body.register_forward_hook(_doubling),
        lambda block: block.body[1][1].register_forward_hook(_doubling),
        lambda block: block.skip.register_forward_hook(_doubling),
        lambda block: block.body.append(nn.GELU()),
        lambda block: setattr(block, "skip", nn.GELU()),
    ],
)
def test_a_block_that_is_changed_after_attach_runs_unfused(change):
    fused, unfused = on_branches(blocks(ThroughAnIdentity()))
    assert_same_step(fused, unfused)  # the first call would refuse a GELU after the site
    change(fused[1])
    change(unfused[1])
    assert fused_sites(fused) == fused_calls(fused) == 1
    assert_same_step(fused, unfused)


def test_a_hook_that_a_later_pre_hook_adds_runs_in_that_call():
    def hook_the_branch(block, inputs):
        block.body.register_forward_hook(_doubling)

    fused, unfused = on_branches(blocks(ThroughAnIdentity()))
    for model in (fused, unfused):
        model[1].register_forward_pre_hook(hook_the_branch)
    assert_same_step(fused, unfused)


class BothTerms(Block):
    def forward(self, x):
        return F.relu(self.body(x) + self.body(-x))


def test_a_site_that_makes_both_terms_draws_in_their_order():
    fused, unfused = both(blocks(BothTerms()), after=["1.body", "2.body"])
    assert fused_calls(fused) == 2
    assert_same_step(fused, unfused)


@pytest.mark.parametrize("after", [["1", "1.bn2"], ["1.bn1", "1.bn2"]], ids=str)
def test_a_block_with_two_sites_fuses_one(after):
    fused, unfused = both(blocks(BasicBlock(4, 4)), after=after)
    assert fused_sites(fused) == 1
    assert_same_step(fused, unfused)


def test_eval_mode_copies_pickles_and_detach():
    model, x = blocks(BasicBlock(4, 4)), torch.randn(2, 4, 6, 6)
    fused, unfused = on_branches(model)
    assert list(fused.state_dict()) == list(model.state_dict())
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert fused_calls(twin) == 2
        assert_same_step(twin, copy.deepcopy(unfused))
    assert torch.equal(fused.eval()(x), model.eval()(x))
    sd.detach(fused)
    assert vars(fused[1]).keys() == vars(model[1]).keys()
    assert_same_step(fused.train(), model.train())


@pytest.mark.slow
def test_a_compiled_block_whose_branch_is_a_sequential():
    torch.compiler.reset()
    (fused, unfused), x = on_branches(blocks(OneLine())), torch.randn(2, 4, 6, 6)
    fused.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(fused, x), step(unfused, x))
