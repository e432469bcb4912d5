"""In a causal model, no later token changes an earlier output by one bit, or `attach` refuses the layer."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import structdrop as sd
from tests.attach_models import HEADS, WIDTH, calls_in, dropped, seeded, torch_encoder, transformer

LENGTH, HALF = 16, 8
STEPS = torch.arange(LENGTH)
TRIANGLE = STEPS[:, None] >= STEPS
# Which keys each query may see. Under each mask, the first half sees nothing of the second.
MASKS = {
    "causal": TRIANGLE,
    "prefix": TRIANGLE | (STEPS < 5),
    "chunks": STEPS[:, None] // 4 >= STEPS // 4,
    "strict": (STEPS[:, None] > STEPS) | (STEPS[:, None] + STEPS == 0),
}


class Mixing(nn.Module):
    """Self-attention by hand. None of its names says that it is causal."""

    def __init__(self, how):
        super().__init__()
        self.how, self.qkv, self.out = how, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        if how == "buffer":
            self.register_buffer("bias", TRIANGLE.float())

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.how in ("flag", "both ways"):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=self.how == "flag")
        else:
            allowed = self.bias if self.how == "buffer" else torch.ones(x.shape[1], x.shape[1]).tril()
            y = (q @ k.mT).masked_fill(allowed == 0, -math.inf).softmax(3) @ v
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Mixing(how), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.out(self.rnn(x)[0])


class Dilated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(WIDTH, WIDTH, 3), nn.Conv1d(WIDTH, WIDTH, 3, dilation=2)

    def forward(self, x):
        return x + self.second(F.pad(self.first(F.pad(x, (2, 0))).tanh(), (4, 0)))


class Stack(nn.Module):
    def __init__(self, block, channels_first=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, WIDTH), nn.Linear(WIDTH, 40)
        self.blocks, self.channels_first = nn.Sequential(block(), block()), channels_first

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.blocks(x.mT).mT if self.channels_first else self.blocks(x))


def gpt(how):
    return lambda: Stack(lambda: Block(how)), lambda model, ids: model(ids)


def bert(mask):
    bias = torch.zeros(3, 1, LENGTH, LENGTH).masked_fill(~MASKS[mask], torch.finfo(torch.float32).min)
    return lambda: transformer("bert"), lambda model, ids: model(ids, attention_mask=bias)[0]


def encoder(mask):
    table = torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(1))
    return torch_encoder, lambda model, ids: model(table[ids], mask=~MASKS[mask])


def llama():
    return transformer("llama", "AutoModelForCausalLM", num_key_value_heads=HEADS, head_dim=WIDTH // HEADS)


BY_HAND = {
    "gpt-flag": gpt("flag"),
    "gpt-buffer": gpt("buffer"),
    "gpt-made-in-forward": gpt("made"),
    "lstm": (lambda: Stack(Recurrent), lambda model, ids: model(ids)),
}
LIBRARIES = {
    "bert-prefix": bert("prefix"),
    "bert-causal": bert("causal"),
    "encoder-chunks": encoder("chunks"),
    "encoder-strict": encoder("strict"),
    "llama": (llama, lambda model, ids: model(ids).logits),
    "gpt2": (lambda: transformer("gpt2", "AutoModelForCausalLM"), lambda model, ids: model(ids).logits),
}
ON_TOKENS = BY_HAND | LIBRARIES
CAUSAL = ON_TOKENS | {"convolutions": (lambda: Stack(Dilated, True), lambda model, ids: model(ids))}


def two_texts():
    """They have the same first half."""
    ids = torch.randint(2, 20, (3, LENGTH), generator=torch.Generator().manual_seed(2))
    return ids, ids + 20 * (STEPS >= HALF)


def assert_no_leak(model, run):
    first, second = (seeded(lambda model, ids=ids: run(model, ids), model) for ids in two_texts())
    assert torch.equal(first[:, :HALF], second[:, :HALF])
    assert not torch.equal(first[:, HALF:], second[:, HALF:])


@pytest.mark.parametrize("where", [None, "block"])
@pytest.mark.parametrize("name", CAUSAL)
def test_prob_drop_block_serves_causal_models(name, where):
    build, run = CAUSAL[name]
    model = build()
    sd.attach(model, sd.ProbDropBlock(0.3, 3), where=where)
    assert_no_leak(model, run)
    calls = calls_in(model, lambda model: run(model, two_texts()[0]))
    assert len(calls) >= 2
    assert all(dropped(call) > 0.1 for call in calls)


@pytest.mark.parametrize("name", LIBRARIES)
def test_prob_drop_block_serves_their_attention(name):
    build, run = LIBRARIES[name]
    model = build()
    clean = run(model, two_texts()[0])
    sd.attach(model, sd.ProbDropBlock(0.3, 3), after=[], attention=True)
    assert_no_leak(model, run)
    assert not torch.allclose(run(model, two_texts()[0]), clean, atol=1e-5)


@pytest.mark.parametrize("name", ON_TOKENS)
def test_attention_dropout_is_refused_in_causal_models(name):
    """At the latest, by the first call in training."""
    build, run = ON_TOKENS[name]
    model = build()

    def attach_and_run():
        sd.attach(model, sd.AttentionDropout(WIDTH, 0.3))
        run(model, two_texts()[0])

    with pytest.raises(ValueError, match="causal"):
        attach_and_run()


def test_attention_dropout_is_refused_when_a_later_call_is_causal():
    class Switched(Block):
        def forward(self, x, one_way=False):
            self.attn.how = "flag" if one_way else "both ways"
            return super().forward(x)

    blocks, x = nn.ModuleList(Switched("both ways") for _ in range(2)), torch.randn(3, LENGTH, WIDTH)
    sd.attach(blocks, sd.AttentionDropout(WIDTH, 0.25))
    for _ in range(3):
        blocks[0](x)
    with pytest.raises(ValueError, match="causal"):
        blocks[0](x, one_way=True)


def test_attention_dropout_serves_a_hand_written_encoder():
    build, run = gpt("both ways")
    model = build()
    sd.attach(model, sd.AttentionDropout(WIDTH, 0.25))
    calls = calls_in(model, lambda model: run(model, two_texts()[0]))
    assert [dropped(call) for call in calls[-2:]] == [0.25, 0.25]


@pytest.mark.parametrize("seed", range(10))
def test_an_encoder_whose_branches_round_to_almost_nothing_is_not_taken_for_causal(seed):
    class Scaled(Block):
        def forward(self, x):
            return x + 2e-3 * self.attn(self.ln_1(x))

    torch.manual_seed(seed)
    model = Stack(lambda: Scaled("both ways")).bfloat16()
    assert len(sd.attach(model, sd.AttentionDropout(WIDTH, 0.25))) == 2
    model(two_texts()[0])


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_papers_form_is_refused_in_a_known_causal_model(name):
    with pytest.raises(ValueError, match="causal"):
        sd.attach(LIBRARIES[name][0](), sd.ProbDropBlock(0.3, causal=False))


@pytest.mark.parametrize("layer", [sd.DropBlock(0.0), sd.DropBlock(0.2), sd.ProbDropBlock(0.2)], ids=repr)
def test_a_static_cache_is_aligned_top_left(layer):
    from transformers import StaticCache

    def run(model, ids):
        return model(ids, past_key_values=StaticCache(config=model.config, max_cache_len=2 * LENGTH)).logits

    model, ids = llama(), two_texts()[0]
    with torch.no_grad():
        clean = run(model, ids)
        sd.attach(model, layer, attention=True)
        assert_no_leak(model, run)
        if layer.p == 0:
            torch.testing.assert_close(run(model, ids), clean)


@pytest.mark.parametrize("layer", [sd.ProbDropBlock(0.3, causal=False), sd.AttentionDropout(WIDTH)], ids=repr)
@pytest.mark.parametrize("how", ["mask", "positions", "hand-written"])
def test_layers_that_mix_tokens_refuse_packed_rows(how, layer):
    class Packed(Block):
        def forward(self, x, documents):
            same = documents[:, None] == documents
            return x + self.mlp(F.scaled_dot_product_attention(*self.attn.qkv(x).chunk(3, 2), same))

    ids, documents = two_texts()[0], STEPS // 6
    model = nn.ModuleList([Packed(""), Packed("")]) if how == "hand-written" else transformer("bert")
    run = {
        "mask": lambda documents: model(ids, (documents[:, None] == documents).expand(3, 1, -1, -1)),
        "positions": lambda documents: model(ids, position_ids=(STEPS - 6 * documents)[None]),
        "hand-written": lambda documents: model[0](torch.randn(3, LENGTH, WIDTH), documents),
    }[how]
    sd.attach(model, layer)
    with pytest.raises(ValueError, match="packs several sequences"):
        run(documents)
    assert calls_in(model, lambda _: run(0 * documents))
