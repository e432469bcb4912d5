"""A set-up comes back from the folder that `save_pretrained` wrote."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import WIDTH
from tests.support.processes import python

CLASSIFIER = "AutoModelForSequenceClassification"
MODELS = {
    "bert": m.Case(lambda: m.transformer("bert"), m.on_text),
    "classifier": m.Case(lambda: m.transformer("bert", CLASSIFIER), m.on_text),
    "vit": m.Case(lambda: m.transformer("vit"), m.on_pixels),
    "beit": m.Case(lambda: m.transformer("beit"), m.on_pixels),
}


def vectors(model):
    return [layer.weight for layer in m.layers(model).values()]


def ranked(build):
    model = build()
    sd.attach(model, sd.AttentionDropout(WIDTH, 0.3))
    for vector in vectors(model):
        vector.detach().normal_()
    return model


def reopened(kind, folder):
    model = kind.from_pretrained(folder)
    sd.attach(model, model.config.structdrop)
    return model.train()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in MODELS), ("bert", torch.float64), ("bert", torch.bfloat16)],
)
def test_layers_rates_and_vectors_come_back(name, dtype, tmp_path):
    build, run = MODELS[name]
    model = ranked(lambda: build().to(dtype))
    sd.attach(model, sd.ProbDropBlock(0.2, 3, max_saliency=2))
    next(iter(m.layers(model).values())).p = 0.4
    schedule = sd.LinearSchedule(model, 10)  # which holds every p at 0
    model.save_pretrained(tmp_path, max_shard_size=5000)
    assert not hasattr(model.config, "structdrop")
    schedule.step(10)
    again = reopened(type(model), tmp_path)
    assert sd.plan(again) == sd.plan(model)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(m.seeded(run, again), m.seeded(run, model))


@pytest.mark.parametrize(("saved", "kind"), [("classifier", "AutoModel"), ("bert", CLASSIFIER)])
def test_the_head_may_come_or_go(saved, kind, tmp_path):
    model = ranked(MODELS[saved].build)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(vectors(reopened(getattr(transformers, kind), tmp_path)), vectors(model))


@pytest.mark.parametrize("name", MODELS)
def test_vectors_whose_keys_the_file_has_renamed_still_load(name, tmp_path):
    """As Trainer loads a checkpoint, and as a folder of release 0.2.0 must be loaded."""
    model = ranked(MODELS[name].build)
    model.save_pretrained(tmp_path)
    again = ranked(lambda: transformers.AutoModel.from_pretrained(tmp_path))
    again.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    torch.testing.assert_close(vectors(again), vectors(model))


@pytest.mark.parametrize(("name", "part"), [("bert", "bert"), ("bert", "bert.encoder"), ("vit", "vit")])
def test_a_model_saves_the_trained_vectors_of_a_part_that_was_given_to_attach(name, part, tmp_path):
    model = m.transformer(name, CLASSIFIER if name == "bert" else "AutoModelForImageClassification")
    sd.attach(model.get_submodule(part), sd.AttentionDropout(WIDTH, 0.3))
    model.save_pretrained(tmp_path / "first")

    resumed = type(model).from_pretrained(tmp_path / "first")
    sd.attach(resumed.base_model, resumed.config.structdrop)
    torch.testing.assert_close(vectors(resumed), vectors(model))
    for vector in vectors(resumed):
        vector.detach().normal_()
    pickle.loads(pickle.dumps(resumed)).save_pretrained(tmp_path / "second")
    torch.testing.assert_close(vectors(reopened(type(model), tmp_path / "second")), vectors(resumed))
    model.load_state_dict(load_file(tmp_path / "second/model.safetensors"), strict=False)
    torch.testing.assert_close(vectors(model), vectors(resumed))


def test_a_model_with_no_site_saves_no_plan_though_it_shares_its_config(tmp_path):
    model = ranked(MODELS["bert"].build)
    type(model)(model.config).save_pretrained(tmp_path)
    assert "structdrop" not in json.loads((tmp_path / "config.json").read_text())


def test_vectors_load_into_blocks_in_checkpoint_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, other = (ranked(MODELS["bert"].build) for _ in range(2))
    model.encoder.layer = torch.nn.ModuleList(map(checkpoint_wrapper, model.encoder.layer))
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(vectors(model), vectors(other))


def test_a_vector_with_no_place_is_an_error():
    with pytest.raises(RuntimeError, match=r"which site the saved vector 'layer\.7"):
        ranked(MODELS["bert"].build).load_state_dict({"layer.7.structdrop.weight": torch.ones(WIDTH)}, False)


def test_a_state_that_is_passed_has_the_vectors(tmp_path):
    model, other = (ranked(MODELS["bert"].build) for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    torch.testing.assert_close(vectors(reopened(type(model), tmp_path)), vectors(other))


def test_a_copy_saves_itself_and_a_detached_model_saves_no_plan(tmp_path):
    model = ranked(MODELS["bert"].build)
    other, gone = copy.deepcopy(model), weakref.ref(model)
    gc.collect()  # what planning left
    del model
    assert gone() is None
    other.save_pretrained(tmp_path / "first")
    again = reopened(type(other), tmp_path / "first")
    sd.detach(again)
    again.save_pretrained(tmp_path / "second")
    assert "structdrop" not in json.loads((tmp_path / "second/config.json").read_text())


def test_a_layer_of_the_users_own_class_is_saved_without_a_plan(tmp_path):
    class Mine(sd.DropBlock):
        pass

    model = m.transformer("bert")
    sd.attach(model, Mine())
    with pytest.warns(UserWarning, match="lack structdrop's plan.*Mine"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
def test_the_folder_opens_without_structdrop(tmp_path):
    ranked(MODELS["bert"].build).save_pretrained(tmp_path)
    script = "import sys, transformers; transformers.AutoModel.from_pretrained(sys.argv[1])"
    assert python("-c", f"{script}; print('structdrop' in sys.modules)", str(tmp_path))[0] == "False\n"
