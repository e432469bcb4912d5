"""A replayed graph draws new masks, at the schedule's current rates."""

import pytest
import torch
from torch._dynamo.utils import counters

import structdrop as sd
from tests.support.every_layer import (
    EveryLayer,
    alike,
    assert_draws_as_eager,
    checked_outputs,
    ones,
    outputs_and_gradients,
    shares,
)
from tests.support.targets import needs_gpu


# The larger planes take a launch for each step.
@pytest.mark.parametrize("side", [16, 300])
def test_a_cuda_graph(on_gpu, side):
    model, inputs = EveryLayer().cuda(), ones(4, side, "cuda")
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        outputs_and_gradients(model, inputs)
    torch.cuda.synchronize()
    schedule, graph = sd.LinearSchedule(model, 2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs, gradients = outputs_and_gradients(model, inputs)

    def replay():
        graph.replay()
        torch.testing.assert_close(gradients, outputs)
        return outputs

    for _ in range(4):
        assert_draws_as_eager(replay, model, inputs)
        schedule.step()


@needs_gpu
@pytest.mark.gpu
def test_reduce_overhead():
    torch.compiler.reset()
    counters.clear()
    model, inputs = EveryLayer().cuda(), ones(4096, 12, "cuda")
    schedule, compiled = (
        sd.LinearSchedule(model, 10),
        torch.compile(model, fullgraph=True, mode="reduce-overhead"),
    )

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        return checked_outputs(compiled, inputs)

    # Inductor has a generator of its own, so only the shares can be held against eager mode's.
    for _ in range(13):
        assert shares(step()) == pytest.approx(shares(model(inputs)), abs=0.015)
        schedule.step()
    assert not alike({name: y.clone() for name, y in step().items()}, step())
    assert counters["stats"]["unique_graphs"] <= 3
    assert not counters["inductor"]["cudagraph_skips"]
    with torch.profiler.profile() as profiler:
        step()
    # Python would run the operators if they had been left out of the captured graphs.
    assert not [event.name for event in profiler.events() if event.name.startswith("structdrop::")]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_model_captured_at_the_start_of_its_schedule(on_gpu, compiled):
    from torchvision.models.resnet import BasicBlock

    torch.compiler.reset()
    model, x = torch.nn.Sequential(BasicBlock(64, 64)), torch.full((8, 64, 7, 7), 99.0, device="cuda")
    sd.attach(model.cuda(), sd.ProbDropBlock(0.3), where="block")
    run = torch.compile(model, fullgraph=True) if compiled else model
    x.requires_grad_()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(run(x).sum(), x)
    torch.cuda.synchronize()
    schedule, graph = sd.LinearSchedule(model, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        y = run(x)
        torch.autograd.grad(y.sum(), x)
    graph.replay()
    assert y.all()
    schedule.step()
    graph.replay()
    first = y.clone()
    graph.replay()
    assert (y == 0).float().mean().item() == pytest.approx(0.3, abs=0.05)
    assert not torch.equal(first, y)
