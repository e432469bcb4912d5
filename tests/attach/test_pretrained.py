"""How far the one-call default moves pretrained transformers at once. Random weights would hide any harm."""

import re

import pytest
import torch
from torch import nn

import structdrop as sd
from tests.layers.test_pretrained import TEXTS

pytestmark = pytest.mark.slow


def language_model(name, head):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    model = getattr(transformers, head).from_pretrained(name)
    return model, lambda: model(**batch).logits[batch.attention_mask.bool()]


def image_model(name, head):
    import transformers
    from sklearn.datasets import load_sample_images

    photos = torch.stack([torch.tensor(each) for each in load_sample_images().images]).permute(0, 3, 1, 2)
    pixels = nn.functional.interpolate(photos[..., 100:527] / 127.5 - 1, 224, mode="area")
    model = getattr(transformers, head).from_pretrained(name)
    return model, lambda: model(pixels).logits


@pytest.mark.parametrize(
    ("load", "name", "head", "branches"),
    [
        (language_model, "FacebookAI/roberta-base", "AutoModelForMaskedLM", r"output\.dense"),
        (language_model, "distilbert/distilgpt2", "AutoModelForCausalLM", r"c_proj"),
        (
            image_model,
            "google/vit-base-patch16-224",
            "AutoModelForImageClassification",
            r"output\.dense|o_proj|fc2",
        ),
    ],
    ids=["roberta", "distilgpt2", "vit"],
)
@torch.no_grad()
def test_the_default_does_little_more_than_a_dropout_on_the_branches(load, name, head, branches):
    """The plain dropout is torch's, on the last linear layer of each branch. The model's own is off."""

    def divergence(draws=5):
        answers = (logits().log_softmax(1) for _ in range(draws))
        return sum(torch.kl_div(each, clean, log_target=True).sum(1).mean() for each in answers) / draws

    model, logits = load(name, head)
    clean = logits().log_softmax(1)
    ends = [module for path, module in model.named_modules() if re.search(f"({branches})$", path)]
    assert len(ends) == 2 * model.config.num_hidden_layers
    hooks = [end.register_forward_hook(lambda _, args, y: nn.functional.dropout(y, 0.1)) for end in ends]
    plain = divergence()
    for hook in hooks:
        hook.remove()

    for layer in (sd.DropBlock(0.1), sd.ProbDropBlock(0.1)):
        assert len(sd.attach(model, layer)) == len(ends)
        with sd.monte_carlo(model):
            ours = divergence()
        print(f"{name}, {type(layer).__name__}: {ours:.4f}, against {plain:.4f}")
        assert 0 < ours <= 2.5 * plain
        sd.detach(model)
