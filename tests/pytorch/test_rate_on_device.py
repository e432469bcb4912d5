"""A layer's `p` lies on its model's GPU before anything is compiled, so a captured graph follows a schedule.

Without a GPU, the meta device is taken for one.
"""

import copy
import io
import itertools

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock

import structdrop as sd
from structdrop._ops.blocks import drop_blocks
from structdrop._ops.draw import DrawSettings
from tests.support.targets import needs_gpu


@pytest.fixture(params=["meta", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request, monkeypatch):
    monkeypatch.setattr("structdrop._layers.modules._WITH_GRAPHS", (request.param,))
    torch.compiler.reset()
    return request.param


def _model():
    return nn.Sequential(BasicBlock(8, 8))


def _attached(model):
    sd.attach(model, sd.ProbDropBlock(0.3))
    return model


def _reloaded(model, **options):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


def _devices_of_p(model):
    layers = [module for module in model.modules() if isinstance(module, sd.Layer)]
    return [[each.type for each in layer._live_p] for layer in layers]


def _assert_one_graph_reads_p(model, device, schedule=None):
    """The schedule is made after the first call, unless there is one already."""
    inputs = []

    def note_inputs(graph, given):
        inputs.append(given)
        return graph

    compiled = torch.compile(model, backend=note_inputs, fullgraph=True, dynamic=False)
    x = torch.ones(2, 8, 7, 7, device=device)
    compiled(x)
    schedule = schedule or sd.LinearSchedule(model, 2)
    for _ in range(2):
        compiled(x)
        schedule.step()
    (given,) = inputs
    (p,) = (each for each in given if each.dtype == torch.float64)
    assert p.device == x.device
    assert p.is_meta or p.item() == 0.3


ORDERS = [
    order
    for steps in (("attach", "move"), ("attach", "move", "schedule"))
    for order in itertools.permutations(steps)
    if "attach" in order[: order.index("schedule") if "schedule" in order else None]
]


@pytest.mark.parametrize("order", ORDERS, ids=", ".join)
def test_any_order_compiles_once(device, order):
    model = _model()
    steps = {
        "attach": lambda: _attached(model),
        "move": lambda: model.to(device),
        "schedule": lambda: sd.LinearSchedule(model, 2),
    }
    results = {name: steps[name]() for name in order}
    _assert_one_graph_reads_p(model, device, results.get("schedule"))


@pytest.mark.parametrize("clone", [copy.deepcopy, _reloaded], ids=["deepcopy", "pickle"])
def test_a_copy_has_a_p_of_its_own_on_the_device(device, clone):
    model = _attached(_model().to(device)).bfloat16().float()
    twin = clone(model)
    (ours,), (theirs,) = (each[0].bn2.structdrop._live_p.values() for each in (model, twin))
    assert ours is not theirs
    _assert_one_graph_reads_p(twin, device)


def test_p_is_loaded_where_the_weights_are(device):
    assert _devices_of_p(_reloaded(_attached(_model()), map_location=device)) == [[device]]


@needs_gpu
@pytest.mark.gpu
def test_a_model_saved_on_a_gpu_loads_on_the_cpu():
    assert _devices_of_p(_reloaded(_attached(_model().cuda()), map_location="cpu")) == [[]]


def test_a_model_that_has_left_the_device_is_saved_without_it(device):
    model = _attached(_model().to(device)).to_empty(device="cpu")
    assert _devices_of_p(_reloaded(model)) == [[]]


def test_each_site_takes_the_device_of_the_weights_nearest_to_it(device):
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()) for _ in range(2)))
    model.append(nn.Conv2d(8, 8, 1))
    model[1].to(device)
    sd.attach(model, sd.DropBlock(layout="NCHW"), after=nn.ReLU)
    assert _devices_of_p(model) == [[], [device]]


def test_attention_sites(device):
    from timm.models.vision_transformer import Block

    model = nn.Sequential(Block(8, 2)).to(device)
    sd.attach(model, sd.Dropout(0.1), attention=True)
    assert _devices_of_p(model) == [[device]] * 3


def test_accelerate(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), torchvision.ops.DropBlock2d(0.3, 3)).to(device)
    sd.accelerate(model)
    _assert_one_graph_reads_p(model, device)


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (sd.ProbDropBlock(), (2, 64, 7, 7)),
        (sd.ProbDropBlock(layout=sd.Tokens(2)), (5, 45, 128)),
        (sd.ProbDropBlock(layout="NCL"), (2, 4, 600)),
    ],
    ids=["a map", "tokens", "signals"],
)
def test_kernels_work_out_the_seed_rate_of_a_p_in_memory(on_kernels, layer, shape, p):
    """So the key is all that a compiled or captured call launches besides them."""
    x = on_kernels.randn(*shape, dtype=torch.float64 if layer.layout == "NCL" else torch.bfloat16)
    live_p = torch.tensor(p, dtype=torch.float64, device=x.device)

    def output(settings):
        torch.manual_seed(0)
        return drop_blocks(x, layer._request(x)._replace(settings=settings))

    expected = output(DrawSettings(p))
    assert torch.equal(output(DrawSettings(0.0, live_p)), expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        output(DrawSettings(0.0, live_p))
    operators = {event.name.removeprefix("aten::") for event in profiler.events() if "aten::" in event.name}
    assert {name for name in operators if "empty" not in name} - {"view"} == {"randint", "random_"}
