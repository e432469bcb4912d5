"""A plan that comes as plain data is checked against one schema, before anything is allocated."""

import base64
import json
import math
import struct
from collections import UserList
from types import MappingProxyType

import pytest
import torch
from torch.overrides import TorchFunctionMode

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import WIDTH


def vector(*numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def nested(wrap):
    value = None
    for _ in range(2000):
        value = wrap(value)
    return value


def ranked(**fields):
    return {"layer": {"class": "AttentionDropout", "hidden_size": WIDTH} | fields}


def blocks(**fields):
    return {"layer": {"class": "ProbDropBlock"} | fields}


def plan_with(site):
    return {"format": 1, "sites": [{"name": "layers.0", "at": "output"} | blocks() | site]}


SITES = [
    ({"name": 5}, r"sites\[0\]\.name: it is 5"),
    ({"at": None}, r"\.at: it is None"),
    ({"at": ["output"]}, r"\.at: "),
    ({"note": 1}, r"\.note: "),
    ({"mask": False}, r"\.mask: "),
    ({"fuse": "yes"}, r"\.fuse: "),
    ({3: 4}, "3 is not known"),
    ({"layer": "Dropout"}, r"\.layer: "),
    ({"layer": {"p": 0.1}}, "class=None"),
    ({"layer": {"class": "Tokens"}}, "class='Tokens'"),
    ({"layer": {"class": "AttentionDropout"}}, "'hidden_size' is missing"),
    ({"note": nested(lambda value: [value])}, r"\.note: "),
    (blocks(p="0.1"), r"layer\.p: "),
    (blocks(p=math.nan), "p=nan"),
    (blocks(max_saliency=10**400), "layer: .*too large"),
    (blocks(vector=vector(1)), "'vector' is not known"),
    (blocks(block_size=2**63), r"\.block_size: "),
    (blocks(block_size=nested(lambda value: [value])), r"\.block_size: "),
    (blocks(layout=nested(lambda value: {"class": "Tokens", "heads": value})), r"layout\.heads: "),
    (blocks(layout=nested(lambda value: {"class": "DropBlock", "layout": value})), "class='DropBlock'"),
    (blocks(layout={"class": "TokenGrid", "size": [2**40, 2]}), r"layout\.size: "),
    (ranked(prefix=2**63), r"\.prefix: "),
    (ranked(hidden_size=10**8), r"\.hidden_size: "),
    (ranked(hidden_size=10**6), f"hidden_size=1000000 at 'layers.0'.*{WIDTH} wide"),
    (ranked(hidden_size=2, vector=vector(1, 2)), f"hidden_size=2 at 'layers.0'.*{WIDTH} wide"),
    (ranked(vector=vector(1, 2)), r"\.vector: its 8 bytes"),
    (ranked(vector="é"), r"\.vector: it is not base64"),
    (ranked(vector=[0.0] * WIDTH), r"\.vector: "),
    *((ranked(vector=vector(*[bad] * WIDTH)), r"\.vector: it holds NaN") for bad in (math.nan, -math.inf)),
]
PLANS = [
    *((plan_with(site), message) for site, message in SITES),
    ({"format": 1, "sites": [{"name": "layers.0"} | blocks()]}, "'at' is missing"),
    ({"format": 1, "sites": None}, r"plan\.sites: "),
    ({"format": 1, "sites": ["layers.0"]}, r"sites\[0\]: it is 'layers.0'"),
    ({"format": True, "sites": []}, r"plan\.format: "),
]


class OnlySmallTensors(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not isinstance(result, torch.Tensor) or result.is_meta or result.numel() < 10**5
        return result


@pytest.mark.parametrize(("plan", "message"), PLANS, ids=range(len(PLANS)))
def test_a_bad_field_is_named_before_a_vector_is_allocated(plan, message):
    model = m.torch_encoder()
    before = m.fingerprint(model)
    with pytest.raises(ValueError, match=message), OnlySmallTensors():
        sd.attach(model, plan)
    assert m.fingerprint(model) == before


def test_a_plan_object_does_not_fit_a_model_of_another_width():
    plan = sd.plan(m.transformer("bert"), sd.AttentionDropout(WIDTH))
    with pytest.raises(ValueError, match=f"hidden_size={WIDTH} at .* 32 wide"):
        sd.attach(m.transformer("bert", hidden_size=32), plan)


@pytest.mark.parametrize("learn", [True, False])
def test_a_vector_is_kept_and_a_missing_one_is_initialised(learn):
    given, drawn = m.torch_encoder(), m.torch_encoder()
    sd.attach(given, plan_with(ranked(learn=learn, vector=vector(*range(WIDTH)))))
    sd.attach(drawn, plan_with(ranked(learn=learn)))
    given, drawn = (model.layers[0].structdrop.weight for model in (given, drawn))
    assert given.tolist() == list(range(WIDTH))
    assert 0.1 < drawn.std() < 0.5
    assert (given.requires_grad, drawn.requires_grad, given.dtype) == (learn, learn, torch.float32)


def read_only(data):
    if isinstance(data, dict):
        return MappingProxyType({key: read_only(each) for key, each in data.items()})
    return UserList(map(read_only, data)) if isinstance(data, list) else data


def from_hydra(data):
    data["sites"][1]["layer"]["p"] = "${sites[0].layer.p}"
    return pytest.importorskip("omegaconf").OmegaConf.create(data)


@pytest.mark.parametrize("convert", [read_only, from_hydra])
def test_any_mapping_and_sequence_will_do(convert):
    model = m.torch_encoder()
    plan = sd.plan(model, sd.ProbDropBlock(0.3, (2, 3), layout=sd.Tokens(2), max_saliency=math.inf))
    sd.attach(model, convert(plan.to_dict()))
    assert json.dumps(sd.plan(model).to_dict()) == json.dumps(plan.to_dict())
