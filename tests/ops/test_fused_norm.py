"""A compiled block's last BatchNorm, whose scale and shift our operator applies."""

import copy
from unittest import mock

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from structdrop._attach.tail import call as twins_call
from structdrop._ops import drop_add_relu
from tests.support.targets import needs_gpu

FOLDED, APART = "affine_add_relu", "add_relu"


@pytest.fixture(autouse=True)
def on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(twins_call, "NORM_DEVICES", ("cpu", "cuda"))
    torch.compiler.reset()
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, norm=None, then=None):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 3, padding=1)
        self.norm = norm or nn.BatchNorm2d(16, eps=0.1)
        self.then = then

    def forward(self, x):
        y = self.norm(self.conv(x))
        if self.then is not None:
            y = self.then(y)
        return (y + x).relu()


class InOneLine(Block):
    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


class InAStatement(Block):
    def forward(self, x):
        y = self.norm(self.conv(x))
        y[:, :8] *= 2
        return (y + x).relu()


class InTheResidual(Block):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return (y + y.mul_(2).add(x)).relu()


class InAClosure(Block):
    def forward(self, x):
        def double():
            y.mul_(2)

        y = self.norm(self.conv(x))
        double()
        return (y + x).relu()


class DoublesAView(nn.Module):
    def forward(self, x):
        x[:, :8].mul_(2)
        return x


class Frozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def regularised(block, layer=None, after="0"):
    model = nn.Sequential(block).train().to(memory_format=torch.channels_last)
    for weight in model.parameters():
        if weight.dim() == 1:
            nn.init.normal_(weight)
    sd.attach(model, layer or sd.ProbDropBlock(0.3, 3), after=[after])
    return model


def images(device="cpu"):
    return torch.randn(4, 16, 8, 8, device=device).contiguous(memory_format=torch.channels_last)


def step(model, call, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y = call(x)
    y.float().square().mean().backward()
    return [y, x.grad, *(weight.grad for weight in model.parameters()), *model.buffers()]


def operators_in(graph):
    """Those in its subgraphs too."""
    graphs = (each.graph for each in graph.owning_module.modules() if isinstance(each, torch.fx.GraphModule))
    names = (str(node.target).split(".") for each in graphs for node in each.nodes)
    return [name[1] for name in names if name[0] == "structdrop"]


def compiled_operators(model, x, **options):
    """Ours, in the graph of a step that is first checked against an eager one."""
    seen = []

    def backend(module, inputs):
        seen.extend(operators_in(module.graph))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    twin = copy.deepcopy(model)
    actual = step(model, torch.compile(model, backend=backend, **{"fullgraph": True} | options), x)
    torch.testing.assert_close(actual, step(twin, twin, x))
    return seen


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(lambda: torchvision.models.resnet.Bottleneck(16, 4), id="torchvision"),
        pytest.param(lambda: timm.models.resnet.BasicBlock(16, 16), id="timm"),
        pytest.param(lambda: Block(nn.BatchNorm2d(16, affine=False, track_running_stats=False)), id="bare"),
        InOneLine,
    ],
)
def test_a_step_has_the_eager_values_gradients_and_running_statistics(block):
    assert compiled_operators(regularised(block()), images()) == [FOLDED]


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(lambda: Block(then=nn.LeakyReLU(inplace=True)), id="changed in place"),
        pytest.param(lambda: Block(then=DoublesAView()), id="changed through a view"),
        InAStatement,
        InTheResidual,
        InAClosure,
        pytest.param(lambda: Block(timm.layers.BatchNormAct2d(16)), id="a forward of its own"),
        pytest.param(lambda: Block(Frozen(16)), id="running statistics"),
    ],
)
def test_only_the_untouched_output_of_a_batchs_own_statistics_is_folded(block):
    assert compiled_operators(regularised(block()), images()) == [APART]


def test_a_hook_on_the_batch_norm_still_changes_its_output():
    model = regularised(Block())
    model[0].norm.register_forward_hook(lambda module, inputs, output: output.add_(1))
    assert compiled_operators(model, images()) == [APART]


@pytest.mark.parametrize(
    ("block", "layer", "is_folded"),
    [
        (lambda: torchvision.models.resnet.BasicBlock(16, 16), None, True),
        (Block, sd.DropBlock(0.3, 3), True),
        (Block, sd.Dropout(0.3), False),
        (lambda: Block(Frozen(16)), None, False),
    ],
)
def test_a_site_on_the_branch(block, layer, is_folded):
    block, affines = block(), []
    model = regularised(block, layer, after="0.norm" if isinstance(block, Block) else "0.bn2")
    next(each for name, each in model.named_modules() if name.endswith("structdrop")).train()
    into = drop_add_relu.drop_add_relu_into
    with mock.patch.object(
        drop_add_relu, "drop_add_relu_into", lambda *args: affines.append(args[4]) or into(*args)
    ):
        assert compiled_operators(model, images()) == ["drop_add_relu"]
    assert (affines[0] is not None) == is_folded


def test_with_dynamic_shapes():
    assert set(compiled_operators(regularised(Block()), images(), dynamic=True)) == {FOLDED}


class Checkpointed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return checkpoint(self.model, x, use_reentrant=False)


def test_inside_a_checkpoint():
    model = Checkpointed(regularised(Block(nn.BatchNorm2d(16, track_running_stats=False))))
    assert compiled_operators(model, images()) == [FOLDED]


class BreaksTheGraph(Block):
    def forward(self, x):
        y = self.norm(self.conv(x))
        torch._dynamo.graph_break()
        return (y + x).relu()


def test_across_a_graph_break():
    assert FOLDED in compiled_operators(regularised(BreaksTheGraph()), images(), fullgraph=False)


def test_under_autocast_the_output_is_the_eager_one_to_rounding():
    model, x = regularised(Block(), sd.ProbDropBlock(1e-9, 3)), images().bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)
    torch.testing.assert_close(actual, expected)


def test_a_layer_of_several_launches_is_not_folded():
    assert compiled_operators(regularised(Block(), sd.DropBlock(0.3, 3)), images()) == [APART]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_models_own_steps(strict):
    with pytest.warns(UserWarning, match="exported in training mode"):
        program = torch.export.export(regularised(Block()), (images(),), strict=strict)
    assert operators_in(program.graph) == [APART]


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu]),
    ],
)
@pytest.mark.parametrize("after", ["0", "0.norm"], ids=["block", "branch"])
def test_inductor_gives_the_eager_step(device, after):
    model, x = regularised(Block(), after=after).to(device), images(device)
    twin = copy.deepcopy(model)
    with torch._inductor.config.patch(fallback_random=True), torch.backends.cudnn.flags(allow_tf32=False):
        actual = step(model, torch.compile(model, fullgraph=True), x)
        torch.testing.assert_close(actual, step(twin, twin, x))
