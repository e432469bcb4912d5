"""The guides' recipes for other libraries, run as they are printed. None may reach the network."""

import json
import re
import shutil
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


def recipe(heading, page="libraries", **given):
    """Runs the code under the heading, and returns its variables."""
    page = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    exec(re.search(rf"# {heading}.*?```py\n(.*?)```", page, re.DOTALL)[1], given)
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
    resumed = recipe("`save_pretrained`", "finetune-transformer", folder=tmp_path)["model"]
    assert len(_vectors(resumed)) == 2
    torch.testing.assert_close(_vectors(resumed), _vectors(model))


def test_trl(tmp_path):
    pytest.importorskip("trl")
    from datasets import Dataset

    from tests.training.test_trl import tokenizer

    sizes = {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "intermediate_size": 41,
    }  # which the heads do not divide
    m.transformer("llama", "AutoModelForCausalLM", **sizes).save_pretrained(name := str(tmp_path / "model"))
    tokenizer().save_pretrained(name)
    texts = [" ".join("abcdefgh"[each] for each in torch.randint(8, (3 + row % 7,))) for row in range(64)]
    settings = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "max_length": 32}
    settings |= {"per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "report_to": []}

    def run(folder):
        folder.mkdir(exist_ok=True)
        given = {"name": name, "folder": str(folder), "dataset": Dataset.from_dict({"text": texts})}
        return recipe("Fine-tune", "trl", settings=settings, **given)["trainer"]

    trainer = run(tmp_path / "whole")
    model, checkpoint = trainer.model, tmp_path / "whole/checkpoint-3"
    shutil.copytree(checkpoint, tmp_path / "resumed/checkpoint-3")
    torch.testing.assert_close(
        run(tmp_path / "resumed").model.state_dict(), model.state_dict(), rtol=0, atol=0
    )
    logs = trainer.state.log_history[:6]
    assert [log["structdrop/p"] for log in logs] == pytest.approx([step / 60 for step in range(6)])
    assert sum(log["structdrop/dropped"] for log in logs) == pytest.approx(15 / 60, rel=0.3)
    assert model.is_gradient_checkpointing
    assert {each.p for each in model.modules() if type(each) is torch.nn.Dropout} == {0}
    assert sd.plan(recipe("The plan", "trl", name=name, checkpoint=checkpoint)["model"]) == sd.plan(model)

    batch = next(iter(trainer.get_train_dataloader()))
    ids, positions = batch["input_ids"], batch["position_ids"]
    first = (positions == 0).flatten().cumsum(0).view(ids.shape) == 1

    def logits(ids):
        return m.seeded(
            lambda model: model(ids, position_ids=positions, use_cache=False).logits, model.train()
        )

    one, other = logits(ids), logits(ids.masked_fill(first, 0))
    assert 0 < first.sum() < first.shape[1]
    assert torch.equal(one[~first], other[~first])
    assert not torch.equal(one[first], other[first])
    calls = m.calls_in(model, lambda model: logits(ids))
    assert [(call.layout, m.dropped(call) > 0) for call in calls] == [(sd.Tokens(), True)] * 14
