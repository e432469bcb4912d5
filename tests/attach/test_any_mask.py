"""Layers that need no padding work wherever `nn.Dropout` does, whatever the model's masks and axes are."""

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import HEADS, IDS, MASK, WIDTH

WITHOUT_PADDING = pytest.mark.parametrize(
    "layer",
    [sd.ProbDropBlock(0.3, 2), sd.DropBlock(0.3, 2), sd.BatchDropBlock(0.3, 2)],
    ids=lambda layer: type(layer).__name__,
)
WITH_PADDING = pytest.mark.parametrize(
    "layer", [m.PAPERS_FORM, sd.AttentionDropout(WIDTH, 0.3)], ids=["papers form", "AttentionDropout"]
)


def llama(**options):
    return m.transformer(
        "llama", num_key_value_heads=HEADS, head_dim=WIDTH // HEADS, use_cache=False, **options
    )


def share_dropped(calls):
    return sum(map(m.dropped, calls)) / len(calls)


def assert_trains(model, run):
    calls = m.calls_in(model, lambda model: m.weighted(run(model)).backward())
    assert all(call.mask is None for call in calls)
    assert share_dropped(calls) > 0.1
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    assert gradients
    assert all(each.isfinite().all() for each in gradients)
    return calls


def assert_hidden(model, run, first, second, outputs):
    """These outputs of the model are the same for both inputs, and others are not."""
    assert share_dropped(m.calls_in(model, lambda _: run(first))) > 0.1
    before, after = m.seeded(run, first), m.seeded(run, second)
    assert torch.equal(before[outputs], after[outputs])
    assert not torch.equal(before, after)


# One token reaching another


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("attention", [False, True])
def test_packed_documents_stay_apart(attention, implementation):
    model, ids = llama(attn_implementation=implementation), torch.randint(2, 20, (8, 23))
    positions = torch.cat([torch.arange(9), torch.arange(14)]).expand(8, -1)
    sd.attach(model, sd.ProbDropBlock(0.3), attention=attention)
    edited = ids + 20 * (torch.arange(23) < 9)
    assert_hidden(
        model, lambda ids: model(ids, position_ids=positions)[0], ids, edited, (slice(None), slice(9, None))
    )


@pytest.mark.parametrize("target", [3, 6])
def test_xlnets_hidden_target_does_not_reach_its_prediction(target):
    from transformers import XLNetConfig, XLNetLMHeadModel

    config = XLNetConfig(vocab_size=40, d_model=WIDTH, n_layer=2, n_head=HEADS, d_inner=WIDTH, dropout=0.0)
    model, is_target = XLNetLMHeadModel(config), torch.arange(10) == target
    sd.attach(model, sd.ProbDropBlock(0.3))
    masks = {
        "perm_mask": is_target.float().expand(24, 10, 10),
        "target_mapping": torch.eye(10).expand(24, 10, 10),
    }
    ids = IDS.repeat(8, 1)
    edited = ids.masked_fill(is_target, 2)
    before, after = (m.seeded(lambda ids: model(ids, **masks).logits, each) for each in (ids, edited))
    assert torch.equal(before[:, target], after[:, target])
    assert not torch.equal(before, model(ids, **masks).logits)


class TimeFirstAttention(nn.Module):
    """It takes `(T, N, C)`, and has no flag that says so."""

    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv, self.out = HEADS, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(x).transpose(0, 1).chunk(3, 2)
        return self.out(((query @ key.mT).softmax(2) @ value).transpose(0, 1))


class TorchAttention(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(WIDTH, HEADS)

    def forward(self, x):
        return super().forward(x, x, x)[0]


class TurningBlock(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm, self.attn, self.mlp = nn.LayerNorm(WIDTH), attention(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attn(self.norm(x).transpose(0, 1)).transpose(0, 1)
        return x + self.mlp(x)


@pytest.mark.parametrize("attention", [TimeFirstAttention, TorchAttention])
def test_samples_stay_apart_whichever_axis_holds_them(attention):
    model, x = nn.Sequential(TurningBlock(attention), TurningBlock(attention)), m.tokens()
    assert sd.attach(model, sd.ProbDropBlock(0.3)) == ["0.attn", "0.mlp", "1.attn", "1.mlp"]
    assert_hidden(model, model, x, x.index_fill(0, torch.tensor(1), 3.0), [0, 2])


def test_a_block_that_turns_its_tokens_for_torchs_attention():
    model = nn.Sequential(TurningBlock(TorchAttention), TurningBlock(TorchAttention))
    with pytest.raises(ValueError, match=r"batch second.*after="):  # a grid needs the order of the axes
        sd.attach(model, sd.DropBlock(0.3, 2, layout=sd.TokenGrid((3, 3), 1)))
    sd.attach(model, sd.DropBlock(0.3, 2))
    calls = m.calls_in(model, lambda model: model(m.tokens()))
    assert [call.x.shape for call in calls] == [(3, 10, WIDTH)] * 4


# Outputs of two axes


@pytest.mark.parametrize("layer", [sd.ProbDropBlock, sd.DropBlock])
def test_opts_flat_branch_loses_its_share(layer):
    model = m.transformer("opt", hidden_size=128, ffn_dim=32, word_embed_proj_dim=128)
    sd.attach(model, layer(0.1))
    calls = m.calls_in(model, lambda model: model(torch.randint(2, 40, (16, 32))))
    flat = [call for call in calls if "fc2" in call.name]
    assert [call.x.shape for call in flat] == [(1, 512, 128)] * 2
    assert share_dropped(flat) == pytest.approx(0.1, abs=0.02)


def test_berts_pooled_head_loses_its_share():
    model = m.transformer("bert", "AutoModelForSequenceClassification", hidden_size=128)
    sd.attach(model, sd.ProbDropBlock(0.1), after=nn.Dropout)
    *_, pooled = m.calls_in(model, lambda model: model(torch.randint(2, 40, (256, 3))))
    assert pooled.x.shape == (256, 1, 128)
    assert m.dropped(pooled) == pytest.approx(0.1, abs=0.02)


@WITHOUT_PADDING
def test_a_hand_written_head(layer):
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 2))
    sd.attach(model, layer, after=nn.ReLU)
    assert_trains(model, lambda model: model(torch.randn(8, WIDTH)))


@WITHOUT_PADDING
def test_qwen2_vls_vision_tower_has_no_axis_of_samples(layer):
    from transformers import Qwen2VLConfig, Qwen2VLModel

    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "vocab_size": 40}
    text |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "rope_parameters": rope}
    vision = {"depth": 2, "embed_dim": WIDTH, "hidden_size": WIDTH, "num_heads": HEADS, "patch_size": 2}
    config = Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=3, vision_start_token_id=4)
    model, ids = Qwen2VLModel(config), torch.tensor([[5, 4, *[3] * 6, 6, 7]])
    sd.attach(model, layer)
    image = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    calls = assert_trains(model, lambda model: model(ids, mm_token_type_ids=(ids == 3).int(), **image)[0])
    assert [call.x.shape for call in calls] == [(1, 24, WIDTH)] * 4 + [(1, 10, WIDTH)] * 4


# Masks


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attentions_block_mask():
    model = llama(attn_implementation="flex_attention")
    sd.attach(model, sd.ProbDropBlock(0.3))
    # On a CPU, flex attention has no backward.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        calls = m.calls_in(model, m.on_text)
    assert [m.dropped(call) > 0.1 for call in calls] == [True] * 4


@WITHOUT_PADDING
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_blocks_in_torchs_checkpoint_wrapper(kind, layer):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    plain, wrapped = (
        m.seeded(lambda _: llama() if kind == "llama" else m.transformer(kind), None) for _ in "ab"
    )
    blocks = wrapped.layers if kind == "llama" else wrapped.encoder.layer
    for index, block in enumerate(blocks):
        blocks[index] = checkpoint_wrapper(block)
    results = []
    for model in (plain, wrapped):
        assert len(sd.attach(model, layer)) == 4
        output, gradients = m.gradients(model, m.on_text)
        results.append((output, list(gradients.values())))
    torch.testing.assert_close(*results)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True), nn.Linear(WIDTH, WIDTH)

    def attend(self, x, keys, padding):
        x = x + self.attn(x, keys, keys, key_padding_mask=padding)[0]
        return x + self.mlp(x)


class WithSourceMask(Attending):
    def forward(self, x, memory, src_key_padding_mask):
        return self.attend(x, memory, src_key_padding_mask)


class WithXMask(Attending):
    def forward(self, x, x_mask):
        return self.attend(x, x, x_mask == 0)


class WithValidLens(Attending):
    def forward(self, x, valid_lens):
        return self.attend(x, x, torch.arange(x.shape[1]) >= valid_lens[:, None])


NAMED_MASKS = pytest.mark.parametrize(
    ("block", "arguments"),
    [
        (WithSourceMask, (m.tokens(), MASK == 0)),
        (WithXMask, (MASK,)),
        (WithValidLens, (torch.tensor([6, 10, 7]),)),
    ],
    ids=["src_key_padding_mask", "x_mask", "valid_lens"],
)


@WITHOUT_PADDING
@NAMED_MASKS
def test_masks_may_have_any_name(block, arguments, layer):
    blocks = nn.ModuleList([block(), block()])
    sd.attach(blocks, layer)
    assert_trains(blocks, lambda blocks: blocks[0](m.tokens(), *arguments))
    assert not blocks[0]._forward_pre_hooks


@WITH_PADDING
@NAMED_MASKS
def test_a_layer_that_needs_padding_refuses_such_masks(block, arguments, layer):
    blocks = nn.ModuleList([block(), block()])
    sd.attach(blocks, layer)
    with pytest.raises(ValueError, match="cannot tell how the argument"):
        blocks[0](m.tokens(), *arguments)


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.Conv1d(WIDTH, WIDTH, 1)

    def forward(self, x, attention_mask=None):
        return x + self.second(self.first(x).tanh())


@pytest.mark.parametrize("where", ["block", "branch"])
def test_on_signals_only_prob_drop_block_gets_the_padding(where):
    masks = []
    for layer in (sd.ProbDropBlock(0.3), sd.DropBlock(0.3)):
        blocks = nn.ModuleList([Signals(), Signals()])
        sd.attach(blocks, layer, where=where)
        masks += [call.mask for call in m.calls_in(blocks, lambda blocks: blocks[0](m.tokens().mT, MASK))]
    assert torch.equal(masks[0], MASK.bool())
    assert masks[1] is None


@WITHOUT_PADDING
@pytest.mark.parametrize("build", [llama, m.torch_encoder, lambda: m.transformer("mpnet").encoder])
def test_no_hook_is_put_around_a_site(build, layer):
    model = build()
    sd.attach(model, layer)
    hooks = [hook for module in model.modules() for hook in module._forward_pre_hooks.values()]
    assert {hook.__qualname__ for hook in hooks} == {"SiteGuard.before", "SiteGuard.start"}


@WITHOUT_PADDING
@pytest.mark.parametrize("why", ["patches are dropped", "only the blocks are given"])
def test_patches_without_a_grid_are_a_sequence(why, layer):
    model = m.timm_vit(patch_drop_rate=0.2 if why == "patches are dropped" else 0.0)
    sd.attach(model if why == "patches are dropped" else model.blocks, layer)
    calls = m.calls_in(model, m.on_images)
    assert [call.layout for call in calls] == [sd.Tokens(HEADS)] * 4
    assert share_dropped(calls) > 0.1


def test_a_uniform_layer_on_a_grid_takes_padded_patches():
    model = m.transformer("vit")
    sd.attach(model, sd.DropBlock(0.3, 2))
    assert_trains(
        model, lambda model: model(m.images(), attention_mask=(torch.arange(25) < 20).expand(2, -1))[0]
    )
