"""An attached model under copying, saving, checkpointing and compiling."""

import copy
import pickle

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import IDS, MASK, WIDTH, Case, gradients
from tests.support.processes import python

SALIENT = sd.ProbDropBlock(0.3, 2)


def _attached(build, layer=SALIENT, **options):
    def attached():
        model = build()
        sd.attach(model, layer, **options)
        return model

    return attached


def roberta():
    return m.transformer("roberta", "AutoModelForTokenClassification", num_hidden_layers=1, use_cache=False)


def _two_texts(model):
    """Two batches of one shape, padded differently, before one backward."""
    return m.on_text(model) + m.on_text(model, MASK.flip(0))


def _two_shapes(model):
    """Two grids with the same number of patches."""
    return model(m.images(64, 96)) + model(m.images(96, 64))


CASES = {
    "resnet": Case(_attached(m.timm_resnet, after="layer3"), m.on_images),
    "vit": Case(_attached(lambda: m.timm_vit(depth=1, dynamic_img_size=True), attention=True), _two_shapes),
    "pvt": Case(_attached(m.timm_pvt), _two_shapes),
    "roberta": Case(_attached(roberta, attention=True), _two_texts),
    "roberta-dropouts": Case(_attached(roberta, m.PAPERS_FORM, after=nn.Dropout, attention=True), _two_texts),
    "roberta-ranked": Case(_attached(roberta, sd.AttentionDropout(WIDTH, 0.3)), _two_texts),
    "torch": Case(_attached(m.torch_encoder), m.on_tokens),
}


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
@pytest.mark.parametrize("name", CASES)
def test_a_copy_drops_alike_and_is_its_own(name, clone):
    build, run = CASES[name]
    model = build()
    expected = m.seeded(run, model)
    other = clone(model)
    model.eval()
    assert torch.equal(m.seeded(run, other), expected)
    sd.detach(other)
    assert not m.layers(other)
    assert not torch.equal(m.seeded(run, other), expected)
    assert torch.equal(m.seeded(run, model.train()), expected)


def test_unpickling_registers_the_attention_function(monkeypatch):
    from transformers import AttentionInterface

    model = CASES["roberta"].build()
    saved, expected = pickle.dumps(model), m.seeded(m.on_text, model)
    monkeypatch.delitem(AttentionInterface._global_mapping, "structdrop")
    assert torch.equal(m.seeded(m.on_text, pickle.loads(saved)), expected)


@pytest.mark.slow
def test_attaching_imports_no_other_library():
    script = """
import sys, torch, structdrop
structdrop.attach(torch.nn.TransformerEncoderLayer(8, 2), structdrop.DropBlock())
print(sorted({"timm", "torchvision", "transformers"} & set(sys.modules)))"""
    assert python("-c", script)[0] == "[]\n"


def test_export_in_eval_mode_has_no_trace_of_the_layers():
    model = CASES["vit"].build().eval()
    graph = str(torch.export.export(model, (m.images(),)).graph)
    assert "scaled_dot_product_attention" in graph
    assert "structdrop" not in graph


@pytest.mark.parametrize("name", ["roberta-dropouts", "roberta-ranked"])
def test_save_pretrained(name, tmp_path):
    from safetensors.torch import load_file

    model = CASES[name].build()
    model.save_pretrained(tmp_path)
    plain = type(model).from_pretrained(tmp_path)
    assert plain.config._attn_implementation == "sdpa"
    assert torch.equal(m.on_text(plain), m.on_text(model.eval()))

    again = CASES[name].build()
    again.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(m.seeded(m.on_text, again), m.seeded(m.on_text, model.train()))


def _checkpoint(model, reentrant, monkeypatch):
    if hasattr(model, "supports_gradient_checkpointing"):
        m.enable_checkpointing(model, reentrant)
    else:
        monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
        model.set_grad_checkpointing()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", [name for name in CASES if name != "torch"])
def test_checkpointing_gives_the_same_gradients(name, reentrant, monkeypatch):
    build, run = CASES[name]
    model = build()
    expected = gradients(model, run)
    _checkpoint(model, reentrant, monkeypatch)
    torch.testing.assert_close(gradients(model, run), expected)


def test_any_number_of_calls_may_precede_a_backward():
    model = CASES["roberta-dropouts"].build()

    def run(model):
        return sum(m.on_text(model, MASK.roll(call, 1)) for call in range(70))

    expected = gradients(model, run)
    m.enable_checkpointing(model)
    torch.testing.assert_close(gradients(model, run), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:site")
@pytest.mark.parametrize(
    ("name", "checkpointed"),
    [("vit", True), ("roberta-dropouts", True), ("roberta-ranked", False), ("torch", False)],
)
def test_compiled_in_one_graph(name, checkpointed, monkeypatch):
    torch.compiler.reset()
    build, run = CASES[name]
    model = build()
    expected = gradients(model, run)
    if checkpointed:
        _checkpoint(model, False, monkeypatch)
    model.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(model, run), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:site")
def test_lengths_and_rates_share_a_graph():
    torch.compiler.reset()
    model, graphs = roberta(), []
    sd.attach(model, m.PAPERS_FORM, after="dropout")  # its mask comes from the model's hook, compiled apart
    schedule = sd.LinearSchedule(model, 4)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for length in (10, 9, 8, 7):
        known = len(graphs)
        compiled(IDS[:, :length].contiguous(), MASK[:, :length].contiguous())
        schedule.step()
        assert len(graphs) == known or length > 8


@pytest.mark.slow
def test_pretrained_roberta_trains_on_a_padded_batch():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "FacebookAI/roberta-base"
    model = AutoModelForSequenceClassification.from_pretrained(name)
    texts = ["A warm and funny film that I would gladly see again.", "Dull."]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    labels, real = torch.tensor([1, 0]), batch["attention_mask"].bool()
    assert not real.all()
    with torch.no_grad():
        before = model(**batch).logits
        assert len(sd.attach(model, sd.ProbDropBlock(0.1, 4), attention=True)) == 36
        assert torch.equal(model(**batch).logits, before)

    def loss(model):
        return model(**batch, labels=labels).loss

    first = m.seeded(loss, model.train())
    first.backward()
    with torch.no_grad():
        calls = m.calls_in(model, loss)
    assert len(calls) == 36
    assert all(m.dropped(call) > 0 for call in calls)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model.roberta.encoder.layer[0].attention.self.query.weight.grad.any()

    # Under the same draws, a step lowers the loss.
    torch.optim.SGD(model.parameters(), 1e-3).step()
    with torch.no_grad():
        assert m.seeded(loss, model) < first
