"""What the default form does at once to a pretrained transformer. Random weights would hide any harm."""

import math

import pytest
import torch

import structdrop as sd

pytestmark = pytest.mark.slow

TEXTS = [
    "The river rose through the night, and by morning the lower fields had turned into a shallow brown lake.",
    "She read the letter twice, folded it along its creases, and put it back in the drawer without a word.",
    "A compiler turns a program into instructions that a processor can run, and reports any errors.",
    "Most passengers were asleep when the train crossed the border and began its climb into the hills.",
    "To make the sauce, melt the butter over a low heat, stir in the flour, and add the milk slowly.",
    "The committee met on Tuesday to discuss the budget, but could not agree on how to pay for the school.",
]


def test_roberta_bears_the_default_as_it_bears_dropout():
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    name = "FacebookAI/roberta-base"
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    model = AutoModelForMaskedLM.from_pretrained(name, hidden_dropout_prob=0, attention_probs_dropout_prob=0)

    @torch.no_grad()
    def answers():
        return model.train()(**batch).logits[batch.attention_mask.bool()].log_softmax(1)

    def divergence(layer, draws):
        sd.attach(model, layer, after="**.output.dropout")
        total = sum(torch.kl_div(answers(), clean, log_target=True).sum(1).mean() for _ in range(draws))
        sd.detach(model)
        return total / draws

    clean = answers()
    # A rare draw flips a token that was a near tie, and gives 20 times the usual divergence.
    plain = divergence(sd.Dropout(0.1), 24)
    ours = divergence(sd.ProbDropBlock(0.1), 24)
    print(f"{name}, ProbDropBlock: {ours:.4f}, against {plain:.4f}")
    assert 0 < ours <= 2.5 * plain
    assert divergence(sd.ProbDropBlock(0.1, causal=False, max_saliency=math.inf), 2) > 10 * plain
