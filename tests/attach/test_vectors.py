"""AttentionDropout's vectors are initialised and learn, or there is an error."""

import copy

import pytest
import torch

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import WIDTH


def vectors(model):
    return [layer.weight for layer in m.layers(model).values()]


def train(model, *optimizers):
    for _ in range(3):
        m.weighted(m.on_text(model)).backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("layer_device", ["meta", "cpu"])
def test_vectors_from_the_meta_device_are_initialised(layer_device):
    with torch.device("meta"):
        model = m.transformer("bert")
    with torch.device(layer_device):
        sd.attach(model, sd.AttentionDropout(WIDTH))
    assert all(vector.is_meta for vector in vectors(model))
    model.to_empty(device="cpu").init_weights()
    assert [0.1 < vector.std() < 0.5 for vector in vectors(model)] == [True] * 2

    before = copy.deepcopy(vectors(model))
    torch.testing.assert_close(vectors(model.double().float()), before)


@pytest.mark.parametrize("trained", ["", "pooler"])
def test_an_optimizer_from_before_attach_is_an_error(trained):
    model = m.transformer("bert").requires_grad_(False)
    optimizer = torch.optim.SGD(model.get_submodule(trained).requires_grad_().parameters(), 0.1)
    sd.attach(model, sd.AttentionDropout(WIDTH))
    with pytest.raises(RuntimeError, match=r"no optimizer holds .*'encoder\.layer\.0\.structdrop'"):
        train(model, optimizer)


@pytest.mark.parametrize("way", ["new group", "second optimizer"])
def test_vectors_may_join_an_optimizer_later(way):
    model = m.transformer("bert")
    optimizers = [torch.optim.SGD(model.parameters(), 0.1)]
    sd.attach(model, sd.AttentionDropout(WIDTH, 0.3))
    before = copy.deepcopy(vectors(model))
    if way == "new group":
        optimizers[0].add_param_group({"params": vectors(model)})
    else:
        optimizers.append(torch.optim.SGD(vectors(model), 0.1))
    train(model, *optimizers)
    assert not any(map(torch.equal, vectors(model), before))


@pytest.mark.parametrize("case", ["learn=False", "another model's optimizer"])
def test_vectors_that_nobody_trains_are_no_error(case):
    model = m.transformer("bert")
    trained = model if case == "learn=False" else copy.deepcopy(model)
    optimizer = torch.optim.SGD(trained.parameters(), 0.1)
    sd.attach(model, sd.AttentionDropout(WIDTH, learn=case != "learn=False"))
    before = copy.deepcopy(vectors(model))
    train(trained, optimizer)
    assert all(map(torch.equal, vectors(model), before))
