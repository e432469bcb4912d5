"""The recipes of docs/libraries.md, run as they are printed. None may reach the network."""

import json
import re
import socket
from pathlib import Path

import pytest
import torch

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import IDS, MASK, WIDTH
from tests.support.processes import ROOT, python

pytestmark = pytest.mark.slow


def _refuse(*address, **options):
    pytest.fail(f"a recipe tried to reach {address}")


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", _refuse)


def recipe(heading, **given):
    """Runs the code under the heading, and returns its variables."""
    page = (ROOT / "docs/libraries.md").read_text(encoding="utf-8")
    exec(re.search(rf"## {heading}.*?```py\n(.*?)```", page, re.DOTALL)[1], given)
    return given


def trains_and_spares_the_logits(model, x):
    outputs = []
    calls = m.calls_in(model, lambda model: outputs.append(model(x)))
    m.weighted(outputs[0]).backward()
    assert outputs[0].all()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)
    assert sum(m.dropped(call) > 0 for call in calls) > 0.8 * len(calls)
    return calls


def _write_detection_data(folder):
    from torchvision.utils import save_image

    for kind in ("images", "labels"):
        (folder / kind).mkdir()
    for index in range(4):
        save_image(torch.rand(3, 64, 64), folder / f"images/{index}.png")
        (folder / f"labels/{index}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: images\nval: images\nnames: [thing]\n")


def test_yolo(tmp_path):
    """In a process of its own, since ultralytics patches torch and PIL when it is imported."""
    variables = {"YOLO_OFFLINE": 1, "YOLO_AUTOINSTALL": 0, "YOLO_CONFIG_DIR": tmp_path}
    script = "from tests.attach.test_recipes import train_yolo; train_yolo()"
    _write_detection_data(tmp_path)
    python("-c", script, cwd=tmp_path, **variables)
    shares = json.loads((tmp_path / "shares.json").read_text())
    assert len(shares) == 11
    assert 0.05 < sum(shares) / len(shares) < 0.2
    (checkpoint,) = tmp_path.rglob("last.pt")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(checkpoint)
    assert {name.partition(".")[0] for name in names} & {"structdrop", "ultralytics"} == {"ultralytics"}


def train_yolo():
    """One step on the data in the working directory. It writes down the share that each layer dropped."""
    socket.getaddrinfo = _refuse
    import ultralytics.data.utils

    ultralytics.data.utils.check_font = lambda font: None  # which would download one
    settings = {"data": "data.yaml", "epochs": 1, "imgsz": 64, "batch": 4, "workers": 0, "device": "cpu"}
    settings |= {"plots": False, "amp": False, "project": str(Path.cwd())}
    shares = []

    def record(module, args, y):
        if isinstance(module, sd.Layer) and module.training:
            shares.append((y == 0).float().mean().item())

    with torch.nn.modules.module.register_module_forward_hook(record):
        recipe("Ultralytics", settings=settings)
    Path("shares.json").write_text(json.dumps(shares))


def test_monai():
    from monai.networks.blocks import ResidualUnit

    model = recipe("MONAI")["model"]
    calls = trains_and_spares_the_logits(model, torch.randn(2, 1, 16, 16, 16))
    assert [call.layout for call in calls] == ["NCDHW"] * 3

    sd.detach(model)
    with pytest.warns(UserWarning, match=r"site 'model\.2\.1' \(ResidualUnit\).*logits") as caught:
        sd.attach(model, sd.DropBlock(), after=ResidualUnit)
    assert len(caught) == 1


def test_segmentation_models():
    made = recipe("segmentation_models")
    model = made["model"]
    assert [call.layout for call in trains_and_spares_the_logits(model, m.images())] == ["NCHW"] * 21
    sd.detach(model)
    assert sd.attach(model, sd.ProbDropBlock(), where="block") == made["sites"]


def _vectors(model):
    return [
        weight for name, weight in model.named_parameters() if "structdrop" in name and "original" not in name
    ]


def test_peft_trains_and_saves_the_vectors(tmp_path):
    from peft import PeftModel

    model = recipe("peft", model=m.transformer("bert"))["model"]
    m.weighted(model(IDS, MASK)[0]).backward()
    assert [bool(vector.grad.any()) for vector in _vectors(model)] == [True] * 2
    torch.optim.SGD(_vectors(model), 1.0).step()
    model.save_pretrained(tmp_path)

    base = m.transformer("bert")
    sd.attach(base, sd.AttentionDropout(WIDTH))
    torch.testing.assert_close(_vectors(PeftModel.from_pretrained(base, tmp_path)), _vectors(model))


@pytest.mark.parametrize("targets", [["query"], ["pooler.dense"]])
def test_peft_without_the_recipe_is_refused(targets):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=targets)
    with pytest.raises(ValueError, match="modules_to_save"):
        sd.attach(get_peft_model(m.transformer("bert"), config), sd.AttentionDropout(WIDTH))

    model = m.transformer("bert")
    sd.attach(model, sd.AttentionDropout(WIDTH))
    adapted = get_peft_model(model, config)
    with pytest.raises(RuntimeError, match="modules_to_save"):
        adapted(IDS, MASK)
    for layer in m.layers(model).values():
        layer.learn = False
    assert not torch.equal(adapted(IDS, MASK)[0], adapted.eval()(IDS, MASK)[0])


def test_save_pretrained(tmp_path):
    model = m.transformer("bert")
    sd.attach(model, sd.AttentionDropout(WIDTH))
    model.save_pretrained(tmp_path)
    resumed = recipe("`save_pretrained`", folder=tmp_path)["model"]
    assert len(_vectors(resumed)) == 2
    torch.testing.assert_close(_vectors(resumed), _vectors(model))
