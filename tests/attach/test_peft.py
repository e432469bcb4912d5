"""Models that peft wraps, before `attach` or after it."""

import copy
import json

import pytest
import torch
import transformers

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import HEADS, IDS, WIDTH
from tests.support.processes import python

pytestmark = pytest.mark.slow


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def llama():
    return m.transformer("llama", "AutoModelForCausalLM", num_key_value_heads=HEADS, head_dim=WIDTH // HEADS)


def saved_plan(folder):
    return json.loads((folder / "structdrop.json").read_text())


@pytest.mark.parametrize("order", ["before", "after", "after, on the inner model", "add_adapter"])
def test_a_trainers_checkpoint_has_the_plan(peft, order, tmp_path):
    inner, layer, lora = (
        llama(),
        sd.DropBlock(0.2),
        peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"),
    )
    expected = sd.plan(inner, layer)
    if order in ("before", "add_adapter"):
        sd.attach(inner, layer)
    if order == "add_adapter":
        (model := inner).add_adapter(lora)
    else:
        model = peft.get_peft_model(inner, lora)
    if order.startswith("after"):
        sd.attach(model if order == "after" else inner, layer)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to="none")
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in IDS]).train()

    checkpoint = tmp_path / "checkpoint-1"
    assert saved_plan(checkpoint) == expected.to_dict()
    again = peft.PeftModel.from_pretrained(llama(), checkpoint)
    assert sd.attach(again, saved_plan(checkpoint)) == [f"base_model.model.{site}" for site in expected.sites]


def test_peft_may_be_imported_after_attach(peft, tmp_path):
    script = """import sys, structdrop as sd
from tests.attach_models import transformer
sd.attach(model := transformer("bert"), sd.DropBlock())
assert "peft" not in sys.modules
import peft
peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(sys.argv[1])"""
    python("-c", script, str(tmp_path))
    assert len(saved_plan(tmp_path)["sites"]) == 4


def prompt_tuning(peft, **options):
    return peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2, **options)


def lora(peft, **options):
    return peft.LoraConfig(target_modules=["query"], **options)


@pytest.mark.parametrize("method", [lora, prompt_tuning])
def test_the_saved_plan_has_the_trained_vectors(peft, method, tmp_path):
    sd.attach(model := m.transformer("bert"), sd.AttentionDropout(WIDTH, 0.3))
    model = peft.get_peft_model(model, method(peft, modules_to_save=["structdrop"]))
    trained = [layer.weight for layer in m.layers(model).values() if layer.weight.requires_grad]
    before, optimizer = copy.deepcopy(trained), torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(2):
        m.weighted(m.on_text(model)).backward()
        optimizer.step()
    assert list(map(torch.equal, trained, before)) == [False] * 2
    model.save_pretrained(tmp_path)
    sd.attach(again := m.transformer("bert"), saved_plan(tmp_path))
    torch.testing.assert_close([layer.weight for layer in m.layers(again).values()], trained, rtol=0, atol=0)


@pytest.mark.parametrize("part", ["", "encoder"])
@pytest.mark.parametrize("method", [lora, prompt_tuning])
def test_vectors_that_peft_has_frozen_are_an_error(peft, method, part):
    model = m.transformer("bert")
    sd.attach(model.get_submodule(part), sd.AttentionDropout(WIDTH))
    with pytest.raises(RuntimeError, match="modules_to_save"):
        m.on_text(peft.get_peft_model(model, method(peft)))


@pytest.mark.filterwarnings("error:site")
@pytest.mark.parametrize("saved", ["mlp", "self_attn", "layers.1"])
def test_a_module_that_peft_copies_runs_one_layer(peft, saved, tmp_path):
    model = llama()
    sd.attach(model, sd.DropBlock(0.2, 2), attention=True)
    expected, ids = sd.plan(model).to_dict(), torch.randint(2, 40, (16, 32))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], modules_to_save=[saved]))
    outputs = []
    model.get_base_model().model.layers[1].mlp.register_forward_hook(lambda *call: outputs.append(call[-1]))
    for _ in range(2):
        assert len(m.calls_in(model, lambda model: model(ids))) == 6
        with model.disable_adapter():
            assert len(m.calls_in(model, lambda model: model(ids))) == 6
    assert (torch.cat(outputs) == 0).float().mean() == pytest.approx(0.2, abs=0.02)
    model.save_pretrained(tmp_path)
    assert saved_plan(tmp_path) == expected

    sd.detach(model)
    assert not m.layers(model)
    assert torch.equal(model(ids).logits, model(ids).logits)
