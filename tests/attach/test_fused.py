"""`attach(fuse=True)`: which blocks are fused, and that nothing but time and memory tells."""

import copy
import gc
import importlib.util
import pickle
import weakref
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from recipes.image_models import ResidualBlock
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import structdrop as sd
from bench.memory import is_not_among, saved_bytes
from tests.support.processes import ROOT

assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


def fused_sites(model):
    return repr(model).count("is fused with the last add and ReLU")


def step(model, x):
    """The output, the gradients and the buffers."""
    torch.manual_seed(1)
    model.zero_grad()
    y = model(x.clone())
    y.float().square().mean().backward()
    return y, [each.grad for each in model.parameters()], list(model.buffers())


def both(model, layer=None, **options):
    """A fused copy, and an unfused one."""
    copies = copy.deepcopy(model), copy.deepcopy(model)
    for each, fuse in zip(copies, (True, False), strict=True):
        sd.attach(each, layer or sd.ProbDropBlock(0.3, 2), fuse=fuse, **{"where": "block"} | options)
    assert fused_sites(copies[1]) == 0
    return copies


def assert_same_step(fused, unfused, shape=(2, 4, 6, 6)):
    x = torch.randn(shape)
    assert_identical(step(fused, x), step(unfused, x))


def blocks(block):
    return nn.Sequential(nn.Conv2d(4, 4, 1), block, copy.deepcopy(block))


def small(library, name, **options):
    if library == "timm":
        return timm.create_model(name, num_classes=3, **options)
    return torchvision.models.get_model(name, num_classes=3, **options)


@pytest.mark.parametrize(
    ("build", "sites"),
    [
        (partial(small, "torchvision", "resnet18"), 8),
        (partial(small, "timm", "resnet14t", drop_path_rate=0.2), 4),
        pytest.param(partial(small, "torchvision", "resnext50_32x4d"), 16, marks=pytest.mark.slow),
        pytest.param(partial(small, "torchvision", "regnet_y_400mf"), 16, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "regnety_002"), 13, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "resnest14d"), 4, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "res2net50_26w_4s"), 16, marks=pytest.mark.slow),
        pytest.param(partial(small, "timm", "convnext_atto"), 0, marks=pytest.mark.slow),
    ],
    ids=lambda value: "-".join(value.args) if isinstance(value, partial) else "",
)
def test_resnets_and_their_kin(build, sites):
    fused, unfused = both(build())
    assert fused_sites(fused) == sites
    assert_same_step(fused, unfused, (2, 3, 64, 64))


@pytest.mark.parametrize("kind", [sd.ProbDropBlock, sd.DropBlock, sd.BatchDropBlock, sd.Dropout])
def test_a_training_run_on_a_schedule_under_autocast(kind):
    runs = []
    for model in both(blocks(ResidualBlock(4, 4, 1)), kind(0.3), after=ResidualBlock):
        torch.manual_seed(0)
        optimizer, schedule = torch.optim.SGD(model.parameters(), 0.1), sd.LinearSchedule(model, 2)
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                model(torch.randn(2, 4, 6, 6)).float().square().mean().backward()
            optimizer.step()
            schedule.step()
        runs.append((fused_sites(model), model.state_dict()))
    assert [sites for sites, _ in runs] == [2, 0]
    assert_identical(*(state for _, state in runs))


@pytest.mark.slow
def test_resnet50_keeps_no_more_for_backward_than_with_no_layer():
    plain, x = torchvision.models.resnet50(), torch.randn(2, 3, 224, 224)
    alone, fused, unfused = (
        saved_bytes(partial(each, x), is_not_among(each.parameters())) for each in (plain, *both(plain))
    )
    assert fused < 1.02 * alone
    assert unfused > 1.2 * alone


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act, self.gain, self.calls = nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), 1.0, 0


class OneLine(Block):
    def forward(self, x):
        return torch.relu(torch.add(self.conv(x), x))


class Methods(Block):
    def forward(self, x):
        y = self.conv(x)
        y.add_(x)
        return y.relu_()


class Inherits(OneLine):
    def forward(self, x, scale=0.5, *, shift=0.1):
        y = super().forward(x) * scale - shift
        total = y + x
        out = F.relu(total, inplace=True)
        return out


class Stateful(Block):
    def forward(self, x):
        self.calls += 1
        if torch.rand(()) < 0.3 * self.calls - 0.5:
            return x.tanh()
        y = self.gain * self.conv(x)
        if self.calls > 1:
            y += x
        return self.act(y)


class OverwritesItsInput(Block):
    def forward(self, x):
        x += self.conv.bias[:, None, None] * torch.ones_like(x)
        return self.act(x)


class Unlike(Block):
    def forward(self, x):
        y = self.conv(x)
        y += x.double().mean((2, 3), keepdim=True)
        return self.act(y)


class Broadcasts(Block):
    def forward(self, x):
        return self.act(self.conv(x).mean((2, 3), keepdim=True) + x)


class Checkpoints(Block):
    def forward(self, x):
        def branch(x):
            y = self.conv(x)
            return y.tanh()

        y = checkpoint(branch, x, use_reentrant=False)
        return self.act(y + x)


class AddsANumber(Block):
    def forward(self, x):
        return self.act(1 + self.conv(x))


@pytest.mark.parametrize(
    "kind",
    [OneLine, Methods, Inherits, Stateful, OverwritesItsInput, Unlike, Broadcasts, Checkpoints, AddsANumber],
)
def test_a_users_own_block(kind):
    fused, unfused = both(blocks(kind()), after=kind)
    assert fused_sites(fused) == 2
    for gain in (1.0, 2.0, 0.5, 3.0, 1.0):
        fused[1].gain = unfused[1].gain = gain
        assert_same_step(fused, unfused)
    assert fused[1].calls == unfused[1].calls


class Gelu(Block):
    def forward(self, x):
        return F.gelu(self.conv(x) + x)


class KeepsTheSum(Block):
    def forward(self, x):
        y = self.conv(x) + x
        self.last = y.detach()
        return self.act(y)


class Shadows(Block):
    def forward(self, x, F=torch.special):
        relu = F.expit
        return relu(self.conv(x) + x)


class ShadowsInAClosure(Block):
    def forward(self, x):
        relu = torch.tanh
        return relu((lambda: relu(self.conv(x)))() + x)


class Decorated(Block):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.act(self.conv(x) + x)


relu = F.relu
NO_SOURCE = {"Block": Block}
exec("class Typed(Block):\n    def forward(self, x): return self.act(self.conv(x) + x)", NO_SOURCE)


@pytest.mark.parametrize(
    "kind", [Gelu, KeepsTheSum, Shadows, ShadowsInAClosure, Decorated, NO_SOURCE["Typed"]]
)
def test_a_block_that_cannot_be_followed_runs_unfused(kind):
    fused, unfused = both(blocks(kind()), after=kind)
    assert fused_sites(fused) == 0
    assert_same_step(fused, unfused)


def test_source_that_was_edited_since_its_import_is_not_run(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(
        "import torch\nclass B(torch.nn.Conv2d):\n"
        " def forward(self, x): return (x + x * x.roll(8, 2).roll(8, 3)).relu()"
    )
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(path.read_text().replace("x * x", "x / x"))
    assert fused_sites(both(blocks(module.B(4, 4, 1)), after=module.B)[0]) == 0


def _hook_the_relu(block):
    block.relu.register_forward_hook(lambda module, inputs, output: output * 2)


def _wrap_forward(block):
    inner = block.forward
    block.forward = lambda x: inner(x) * 2


def _replace_forward(block):
    block.forward = block.conv1.forward


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        _hook_the_relu,
        _wrap_forward,
        _replace_forward,
        lambda block: setattr(block, "relu", nn.SiLU()),
    ],
)
def test_a_block_that_is_changed_before_or_after_attach_runs_unfused(change, when):
    model = blocks(BasicBlock(4, 4))
    models = [model, copy.deepcopy(model)]
    for model, fuse in zip(models, (True, False), strict=True):
        steps = [
            partial(change, model[1]),
            partial(sd.attach, model, sd.DropBlock(0.3), where="block", fuse=fuse),
        ]
        for each in steps if when == "before" else reversed(steps):
            each()
    assert fused_sites(models[0]) == 1
    assert_same_step(*models)


def test_eval_mode_runs_the_models_own_code():
    model = blocks(BasicBlock(4, 4)).eval()
    x = torch.randn(2, 4, 6, 6)
    assert torch.equal(both(model)[0](x), model(x))


def test_keys_copies_pickles_and_detach():
    model = blocks(BasicBlock(4, 4))
    fused, unfused = both(model)
    assert list(fused.state_dict()) == list(model.state_dict())
    assert type(fused[1]) is BasicBlock
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert fused_sites(twin) == 2
        assert_same_step(twin, copy.deepcopy(unfused))
    assert all(each.grad is None for each in fused.parameters())
    sd.detach(fused)
    assert vars(fused[1]).keys() == vars(model[1]).keys()
    assert_same_step(fused, model)


def test_a_stored_fused_model():
    model = torch.load(ROOT / "tests/stored/fused-2.pt", weights_only=False)
    assert fused_sites(model) == 2
    unfused = copy.deepcopy(model)
    sd.detach(unfused)
    sd.attach(unfused, sd.ProbDropBlock(0.3, 2), where="block", fuse=False)
    assert_same_step(model, unfused)


def test_a_deleted_model_is_freed_at_once():
    model = both(blocks(BasicBlock(4, 4)))[0]
    gc.collect()  # what `attach` itself left
    block = weakref.ref(model[1])
    del model
    assert block() is None


def test_a_replica_for_data_parallel_runs_its_own_children():
    block = both(blocks(BasicBlock(4, 4)))[0][1]
    replica = block._replicate_for_data_parallel()
    replica.bn2 = nn.Threshold(1e9, 5.0)
    replica.structdrop = sd.ProbDropBlock(1e-12)
    assert fused_sites(replica) == 1
    assert (replica(torch.ones(2, 4, 6, 6)) == 6).all()


@pytest.mark.parametrize("where", ["block", "branch"])
def test_checkpointed_blocks_and_monitor(where):
    fused, unfused = both(blocks(BasicBlock(4, 4)), where=where)
    reports = []
    for model in (fused, unfused):
        model.forward = partial(lambda run, x: checkpoint(run, x, use_reentrant=False), model.forward)
        with sd.monitor(model) as report:
            torch.manual_seed(1)
            model(torch.ones(2, 4, 6, 6))
        reports.append(dict(report))
    assert reports[0] == reports[1] != {}
    assert_same_step(fused, unfused)


@pytest.mark.slow
def test_a_compiled_block_that_checkpoints_its_branch():
    torch.compiler.reset()
    (fused, unfused), x = both(blocks(Checkpoints()), after=Checkpoints), torch.randn(2, 4, 6, 6)
    fused.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(fused, x), step(unfused, x))


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "block by block"])
@pytest.mark.parametrize(("where", "operator"), [("block", "add_relu"), ("branch", "drop_add_relu")])
def test_compiled_with_a_schedule(whole, where, operator):
    torch.compiler.reset()
    counters.clear()
    fused, unfused = both(blocks(BasicBlock(4, 4)), where=where)
    schedules = [sd.LinearSchedule(each, 8) for each in (fused, unfused)]
    for part in [fused] if whole else fused[1:]:
        part.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    x = torch.randn(2, 4, 6, 6)
    for _ in range(4):
        for schedule in schedules:
            schedule.step()
        torch.testing.assert_close(step(fused, x), step(unfused, x))
    assert counters["stats"]["unique_graphs"] == 1
    with torch.profiler.profile() as profile:
        fused(x)
    assert sum(event.name == f"structdrop::{operator}" for event in profile.events()) == 2
