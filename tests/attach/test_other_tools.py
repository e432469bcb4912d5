"""Models and tools with which a site could be lost or misread. It works, or there is an error."""

import copy
import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import BasicBlock

import structdrop as sd
from tests.attach.test_leaks import Block
from tests.attach_models import (
    HEADS,
    IDS,
    MASK,
    PAPERS_FORM,
    WIDTH,
    Tagger,
    bart,
    calls_in,
    dropped,
    fingerprint,
    layers,
    on_images,
    on_text,
    seeded,
    timm_vit,
    tokens,
    transformer,
    weighted,
)

REFUSALS = (ValueError, RuntimeError)


# What attach must find out


def channels_first(x):
    return x.permute(0, 3, 1, 2)


def channels_last(x):
    return x.permute(0, 2, 3, 1)


class PermutesInAHelper(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return channels_last(self.second(self.first(channels_first(x)).tanh()))


@pytest.mark.parametrize("side", [8, 12])
def test_a_permute_in_a_helper_is_not_taken_for_nchw(side):
    model = nn.Sequential(PermutesInAHelper(), PermutesInAHelper(), nn.Flatten(), nn.Linear(8 * side**2, 2))
    sd.attach(model, sd.DropBlock(0.3, 3))
    x = torch.randn(2, side, side, 8)
    if side == 8:  # either axis might hold the channels
        with pytest.raises(ValueError, match="layout="):
            model(x)
    else:
        assert [call.layout for call in calls_in(model, lambda model: model(x))] == ["NHWC", "NHWC"]


@pytest.mark.parametrize("name", ["ResBlockSE", "SEResBlock", "AttentionResBlock", "ConvMLPBlock"])
def test_a_block_may_be_named_after_one_of_its_parts(name):
    def forward(self, x):
        y = self.second(self.first(x).relu())
        return x + y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()

    def block():
        made = kind()
        made.first, made.second, made.gate = (nn.Conv2d(4, 4, size, padding="same") for size in (3, 3, 1))
        return made

    kind = type(name, (nn.Module,), {"forward": forward})
    model = nn.Sequential(nn.Conv2d(3, 4, 1), block(), block(), nn.Flatten(), nn.Linear(4 * 64, 2))
    assert sd.attach(model, sd.DropBlock(0.2, 3)) == ["1.second", "2.second"]


@pytest.mark.parametrize("batch_first", [True, False])
def test_both_halves_of_torchs_transformer(batch_first):
    def run(model):
        source, target = tokens(), tokens()[:, :7]
        if not batch_first:
            source, target = source.transpose(0, 1), target.transpose(0, 1)
        causal, padding = torch.ones(7, 7, dtype=torch.bool).triu(1), MASK == 0
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return model(source, target, tgt_mask=causal, **masks)

    model = nn.Transformer(WIDTH, HEADS, 2, 2, 24, dropout=0.0, batch_first=batch_first)
    clean = run(model)
    sites = sd.attach(model, sd.ProbDropBlock(0.0), attention=True)
    torch.testing.assert_close(run(model), clean)
    for half, branches in (("encoder", 2), ("decoder", 3)):
        assert sum(site.startswith(f"{half}.layers.1.") for site in sites) > branches
    for name, layer in layers(model).items():
        layer.p = 0.5
        assert not torch.allclose(run(model), clean, atol=1e-4), name
        layer.p = 0.0


class LinearPatches(nn.Module):
    def __init__(self):
        super().__init__()
        self.cut, self.head = nn.Linear(3 * 16 * 16, WIDTH), nn.Linear(WIDTH, 4)
        self.cls_token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.blocks = nn.Sequential(Block("both ways"), Block("both ways"))

    def forward(self, images):
        x = self.cut(F.unfold(images, 16, stride=16).mT)
        return self.head(self.blocks(torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1))[:, 0])


@pytest.mark.filterwarnings("ignore:.*sequence")
def test_a_class_token_is_spared_without_a_grid():
    model = LinearPatches()
    sd.attach(model, sd.DropBlock(0.6, 2))
    calls = calls_in(model, on_images)
    assert [torch.equal(call.x[:, 0], call.y[:, 0]) and dropped(call) > 0.3 for call in calls] == [True] * 4


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.0))
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Dropout(0.0))
        self.out = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        return self.out(self.body(x) + self.time(torch.ones(len(x), 1))[..., None, None])


def test_an_error_at_one_site_says_how_to_leave_it_out():
    model = Denoiser()
    sd.attach(model, PAPERS_FORM, after=nn.Dropout)
    with pytest.raises(ValueError, match=r"exclude=.*time\.1"):
        on_images(model)
    model = Denoiser()
    assert sd.attach(model, PAPERS_FORM, after=nn.Dropout, exclude="time.1") == ["body.1"]
    (call,) = calls_in(model, on_images)
    assert dropped(call) == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("additive", [True, False])
def test_a_mask_that_hides_the_diagonal_is_no_padding(additive):
    mask = ~torch.eye(32, dtype=torch.bool).expand(4, 1, 32, 32)
    if additive:
        mask = torch.zeros(mask.shape).masked_fill(~mask, torch.finfo(torch.float32).min)
    model = transformer("bert")
    sd.attach(model, PAPERS_FORM)
    calls = calls_in(model, lambda model: model(torch.randint(2, 40, (4, 32)), attention_mask=mask))
    assert [bool(call.mask.all()) for call in calls] == [True] * 4


def test_attention_dropout_spares_the_token_that_the_head_reads():
    model = transformer("bert", "AutoModelForSequenceClassification")
    sd.attach(model, sd.AttentionDropout(WIDTH, 0.6))
    ids = torch.randint(2, 40, (32, 10))
    last = calls_in(model, lambda model: model(ids))[-1]
    assert dropped(last) > 0.4
    assert torch.equal(last.y[:, 0], last.x[:, 0])


def test_fx_does_not_lose_the_padding():
    """Only the traced model takes the mask."""
    model = Tagger()
    sd.attach(model, PAPERS_FORM, after="blocks.1")
    with pytest.raises(TypeError, match=r"torch\.fx .*attention_mask"):
        torch.fx.symbolic_trace(model)


# What other tools do to a model


def assert_drops_or_refuses(model, run):
    """The model has no dropout of its own, so two calls differ only if a site is at work."""
    try:
        first, second = run(model.train()), run(model)
    except REFUSALS as error:
        if "attach again" in str(error):
            return
        raise
    assert not torch.equal(first, second)
    weighted(first).backward()
    assert any(each.grad is not None and each.grad.any() for each in model.parameters())


def plain_network():
    units = [(nn.Conv2d(size, 4, 3), nn.BatchNorm2d(4), nn.ReLU()) for size in (3, 4)]
    return nn.Sequential(*units[0], *units[1], nn.Conv2d(4, 2, 1))


def test_sync_batch_norm_replaces_the_sites():
    model = plain_network()
    sd.attach(model, sd.DropBlock(0.3), after=nn.BatchNorm2d)
    assert_drops_or_refuses(nn.SyncBatchNorm.convert_sync_batchnorm(model), on_images)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fuse_modules_replaces_the_sites():
    model = plain_network()
    sd.attach(model, sd.DropBlock(0.3), after=nn.ReLU)
    fused = torch.ao.quantization.fuse_modules(model.eval(), [["0", "1", "2"], ["3", "4", "5"]])
    assert torch.equal(on_images(fused), on_images(fused))
    assert_drops_or_refuses(fused, on_images)


@pytest.mark.parametrize("attach_first", [True, False])
def test_peft_wraps_and_unwraps_the_sites(attach_first):
    peft = pytest.importorskip("peft")
    model = transformer("bert")
    if attach_first:
        sd.attach(model, sd.DropBlock(0.3, 2), after="**.query")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"]))
    if not attach_first:
        sd.attach(model, sd.DropBlock(0.3, 2), after="**.query")
    assert_drops_or_refuses(model, on_text)
    assert_drops_or_refuses(model.merge_and_unload().requires_grad_(), on_text)


@pytest.mark.parametrize("wraps", [True, False])
def test_another_library_replaces_the_forward_of_an_attention(wraps):
    model = timm_vit()
    sd.attach(model, sd.DropBlock(0.3, 2), after=[], attention=True)
    for attention in (block.attn for block in model.blocks):
        inner = attention.forward if wraps else type(attention).forward.__get__(attention)
        attention.forward = lambda x, attn_mask=None, is_causal=False, inner=inner: inner(x, attn_mask)
    assert not torch.equal(on_images(model), on_images(model))


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bart"])
def test_cached_generation_of_a_padded_batch(kind, attention):
    if kind == "bart":
        model = bart(head="AutoModelForSeq2SeqLM")
    else:
        sizes = {"num_key_value_heads": HEADS, "head_dim": WIDTH // HEADS} if kind == "llama" else {}
        model = transformer(kind, "AutoModelForCausalLM", **sizes)
    options = {"attention_mask": MASK[1:], "min_new_tokens": 3, "max_new_tokens": 3, "use_cache": True}
    clean = model.generate(IDS[1:], **options)
    sd.attach(model, sd.ProbDropBlock(1e-9, 2), attention=attention)
    assert torch.equal(model.generate(IDS[1:], **options), clean)
    for layer in layers(model).values():
        layer.p = 0.3
    with sd.monte_carlo(model.eval()):
        assert model.generate(IDS[1:], **options).shape == clean.shape


@pytest.mark.parametrize("chunk", [2, 5])
def test_a_feed_forward_that_runs_in_chunks(chunk):
    model = transformer("bert", chunk_size_feed_forward=chunk)
    clean = on_text(model)
    sd.attach(model, sd.ProbDropBlock(0.4, 2))
    calls = calls_in(model, on_text)
    assert len({call.name for call in calls}) == 4
    assert sum(map(dropped, calls)) / len(calls) > 0.1
    assert not torch.equal(on_text(model), clean)

    sd.detach(model)
    sd.attach(model, PAPERS_FORM)  # which needs the whole sequence
    with pytest.raises(ValueError, match=r"is not its own.*exclude="):
        on_text(model)


# Fused blocks


class KeepsAnAlias(BasicBlock):
    def forward(self, x):
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        self.kept = out
        out += x
        return self.relu(out)


class OverwritesItsInput(BasicBlock):
    def forward(self, x):
        x += self.bn2(self.conv2(self.bn1(self.conv1(x.clone())).relu()))
        return self.relu(x)


def call_and_look(block, x):
    return block(x), x, getattr(block, "kept", x)


def call_forward(block, x):
    return block.forward(x)


def call_with_an_earlier_hook(block, x):
    block.register_forward_hook(lambda module, args, output: output + 1, prepend=True)
    return block(x)


def call_a_shallow_copy(block, x):
    shallow = copy.copy(copy.deepcopy(block))
    gc.collect()
    return shallow(x)


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        (BasicBlock, call_forward),
        (BasicBlock, call_with_an_earlier_hook),
        (BasicBlock, call_a_shallow_copy),
        (KeepsAnAlias, call_and_look),
        (OverwritesItsInput, call_and_look),
    ],
)
def test_fusing_changes_nothing_that_can_be_seen(kind, use):
    original, x, results = nn.Sequential(kind(4, 4), nn.Conv2d(4, 2, 1)), torch.randn(2, 4, 6, 6), []
    for fuse in (True, False):
        model = copy.deepcopy(original)
        sd.attach(model, sd.ProbDropBlock(0.3, 2), after="0", fuse=fuse)
        results.append(seeded(lambda model: use(model[0], x.clone()), model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


# The call of attach itself


def python_calls(function, interrupt_at=None):
    """How many functions `function` calls. At one of them, it can be interrupted as by Ctrl-C."""
    count = 0

    def on_event(frame, event, argument):
        nonlocal count
        count += event == "call"
        if event == "call" and count == interrupt_at:
            raise KeyboardInterrupt

    sys.setprofile(on_event)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_attach_does_work_in_proportion_to_the_model():
    def work(depth):
        model = timm_vit(depth=depth)
        return python_calls(lambda: sd.attach(model, sd.ProbDropBlock(0.1), attention=True))

    work(1)  # what is imported or read once
    assert work(48) < 4.4 * work(12)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("build", "attention"),
    [(timm_vit, True), (lambda: transformer("bert"), True), (lambda: nn.Sequential(BasicBlock(3, 3)), False)],
    ids=["vit", "bert", "resnet"],
)
def test_an_interrupted_attach_leaves_the_model_as_it_was(build, attention):
    def attach(model):
        return lambda: sd.attach(model, sd.ProbDropBlock(0.1), attention=attention)

    attach(build())()
    total, model, interrupted = python_calls(attach(build())), build(), 0
    before = fingerprint(model)
    for moment in range(1, total, total // 60):
        try:
            python_calls(attach(model), moment)
        except KeyboardInterrupt:
            interrupted += 1
        else:  # Python drops an exception in a finalizer
            sd.detach(model)
        assert fingerprint(model) == before, moment
        assert torch.is_grad_enabled()
    assert interrupted > 30


@pytest.mark.parametrize("kept", [slice(1), slice(1, None)])
def test_blocks_may_be_removed_after_attach(kept):
    model = transformer("llama", num_key_value_heads=HEADS)
    sd.attach(model, sd.ProbDropBlock(0.3), attention=True)
    model.layers = model.layers[kept]
    assert len(calls_in(model, lambda model: model(IDS, use_cache=False))) == 3
    assert not calls_in(model.eval(), lambda model: model(IDS, use_cache=False))


def test_the_papers_recipe_runs_on_a_vit_and_on_bart():
    layer = sd.ProbDropBlock(0.3, causal=False, max_saliency=torch.inf)
    model = timm_vit()
    sites = sd.attach(model, layer, after=nn.Dropout, attention=True)
    assert {"pos_drop", "head_drop", "blocks.0.attn"} <= set(sites)
    assert len(calls_in(model, on_images)) == len(sites)

    model = bart(head="AutoModelForSequenceClassification", eos_token_id=2)
    with pytest.warns(UserWarning, match="causal attention keeps its own dropout"):
        sites = sd.attach(model, layer, after=nn.Dropout, attention=True)
    assert sites == ["classification_head.dropout", *(f"model.encoder.layers.{i}.self_attn" for i in (0, 1))]
    ids = IDS.index_fill(1, torch.tensor(9), 2)
    assert {call.name.rpartition(".")[0] for call in calls_in(model, lambda model: model(ids))} == set(sites)


@pytest.mark.parametrize("option", ["add_bias_kv", "add_zero_attn"])
def test_an_attention_with_further_keys_is_refused_by_their_name(option):
    with pytest.raises(ValueError, match=option):
        sd.attach(nn.MultiheadAttention(8, 2, **{option: True}), sd.DropBlock(), after=[], attention=True)
