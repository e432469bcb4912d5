"""Each family of the table, on the library's own classes."""

import pytest
import torch
from torch import nn

import structdrop as sd
from structdrop._attach.introspection import class_names
from structdrop._attach.libraries import Library
from tests import attach_models as m
from tests.attach_models import HEADS, MASK, WIDTH, Case

GRID = (4, 6)


def _images(build, layouts):
    return Case(build, m.on_images), layouts


def _pixels(kind, prefix, **options):
    return Case(lambda: m.transformer(kind, **options), m.on_pixels), [sd.TokenGrid(GRID, prefix)] * 2


def _text(kind):
    return Case(lambda: m.transformer(kind), m.on_text), [sd.Tokens(HEADS)] * 2


def _resnetv2(**options):
    from timm.models.resnetv2 import ResNetV2

    return ResNetV2((1, 1), (32, 32), num_classes=4, norm_layer="batchnorm2d", **options)


def _swin_v2():
    model = m.timm_swin("swinv2_tiny_window8_256")
    for name, weight in model.named_parameters():
        if name.endswith("norm1.weight"):
            nn.init.ones_(weight)  # it starts at 0, which would hide the attention
    return model


def _res_post_vit():
    from timm.models.vision_transformer import ResPostBlock

    return m.timm_vit(block_fn=ResPostBlock, class_token=False, global_pool="avg")


# The model, and the layout of each call of a layer.
WITHOUT_ATTENTION = {
    "torchvision-resnet": _images(lambda: m.torchvision_resnet("BasicBlock"), ["NCHW"] * 4),
    "torchvision-resnext": _images(
        lambda: m.torchvision_resnet("Bottleneck", groups=2, width_per_group=4), ["NCHW"] * 4
    ),
    **{
        f"timm-{name}": _images(lambda name=name: m.timm_resnet(name), ["NCHW"] * 5)
        for name in ("resnet18", "wide_resnet50_2", "seresnext50_32x4d", "res2net50_26w_4s", "resnest14d")
    },
    "timm-resnetv2-basic": _images(lambda: _resnetv2(basic=True), ["NCHW"] * 2),
    "timm-resnetv2": _images(_resnetv2, ["NCHW"] * 2),
    "timm-resnetv2-post": _images(lambda: _resnetv2(preact=False), ["NCHW"] * 2),
    "timm-convnext": _images(m.timm_convnext, ["NCHW"] * 4),
    "deberta-v2": _text("deberta-v2"),
    "mpnet": _text("mpnet"),
    "torch": (Case(m.torch_encoder, m.on_tokens), [sd.Tokens(HEADS)] * 2),
}
TEXT = (
    "bert",
    "roberta",
    "distilbert",
    "xlm-roberta",
    "camembert",
    "electra",
    "ernie",
    "albert",
    "modernbert",
)
WITH_ATTENTION = {
    "timm-swin": _images(m.timm_swin, ["NHWC"] * 3),
    "timm-swinv2": _images(_swin_v2, ["NHWC"] * 3),
    "timm-pvt": _images(m.timm_pvt, [sd.TokenGrid((16, 24)), sd.TokenGrid((8, 12))]),
    "timm-vit": _images(m.timm_vit, [sd.TokenGrid(GRID, 1)] * 2),
    "timm-vit-registers": _images(lambda: m.timm_vit(reg_tokens=3), [sd.TokenGrid(GRID, 4)] * 2),
    "timm-vit-res-post": _images(_res_post_vit, [sd.TokenGrid(GRID)] * 2),
    "timm-deit": _images(lambda: m.timm_vit("deit_tiny_distilled_patch16_224"), [sd.TokenGrid(GRID, 2)] * 2),
    "vit": _pixels("vit", 1),
    "deit": _pixels("deit", 2),
    "dinov2": _pixels("dinov2", 1, image_size=64),
    "dinov2-registers": _pixels("dinov2_with_registers", 5, image_size=64),
    **{kind: _text(kind) for kind in TEXT},
}
ALL = WITHOUT_ATTENTION | WITH_ATTENTION


@pytest.mark.parametrize("name", ALL)
def test_each_block_drops_and_eval_and_detach_change_nothing(name):
    (build, run), layouts = ALL[name]
    model = build().eval()
    before, keys, expected = m.fingerprint(model), list(model.state_dict()), run(model)
    sites = sd.attach(model, sd.ProbDropBlock(0.3, 2), where="block")
    assert list(model.state_dict()) == keys
    assert torch.equal(run(model), expected)

    # What each site hands on, as a hook that the user adds sees it.
    outputs = []
    hooks = [
        model.get_submodule(site).register_forward_hook(lambda *call: outputs.append(call[2]))
        for site in sites
    ]
    calls = m.calls_in(model.train(), lambda model: run(model).square().sum().backward())
    assert [call.layout for call in calls] == layouts
    assert {call.name for call in calls} == {f"{site}.structdrop" for site in sites}
    for call, output in zip(calls, outputs, strict=True):
        assert 0.1 < m.dropped(call) < 0.8
        assert torch.equal(call.y, output[0] if isinstance(output, tuple) else output)
        assert call.mask is None
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)

    for hook in hooks:
        hook.remove()
    sd.detach(model)
    assert m.fingerprint(model) == before


@pytest.mark.parametrize("name", ALL)
def test_by_default_each_branch_drops_and_the_stream_is_spared(name):
    (build, run), layouts = ALL[name]
    model = build()
    by_default, on_branches = (sd.plan(model, sd.DropBlock(), where=each) for each in (None, "branch"))
    is_transformer = layouts[0] != "NCHW"
    assert by_default == on_branches

    sd.attach(model, sd.ProbDropBlock(0.3, 2), where="branch")
    calls = m.calls_in(model, lambda model: run(model).square().sum().backward())
    assert len(calls) == len(layouts) * (2 if is_transformer else 1)
    for call, layout in zip(calls[:: 2 if is_transformer else 1], layouts, strict=True):
        assert call.layout == layout or name in ("timm-convnext", "timm-swin", "timm-swinv2")
        assert not call.x.any() or 0.1 < m.dropped(call) < 0.8  # some branches start at zero
        assert call.mask is None

    # With every branch dropped whole, the input still reaches the last block's output.
    blocks = sd.plan(build(), sd.DropBlock(), where="block").sites
    outputs = []
    model.get_submodule(blocks[-1]).register_forward_hook(lambda *call: outputs.append(call[2]))
    for layer in m.layers(model).values():
        layer.p = 1
    run(model)
    assert (outputs[-1][0] if isinstance(outputs[-1], tuple) else outputs[-1]).any()


@pytest.mark.parametrize("name", WITH_ATTENTION)
def test_attention_drops_in_each_block_and_is_otherwise_the_models_own(name):
    (build, run), layouts = ALL[name]
    model = build()
    before, trained, expected = m.fingerprint(model), m.seeded(run, model), run(model.eval())
    sites = sd.attach(model, sd.ProbDropBlock(0.3, 2), after=[], attention=True)
    assert torch.equal(run(model), expected)

    calls = m.calls_in(model.train(), run)
    assert len(calls) == len(layouts)
    assert len({call.name for call in calls}) == len(sites)
    for call in calls:
        assert call.layout == sd.AttentionMap()
        # In a sliding window, a padded query may see no key.
        real_rows = call.x.sum(-1).transpose(1, 2)[MASK.bool() if name in TEXT else ...]
        assert torch.allclose(real_rows, torch.tensor(1.0), atol=1e-5)
        assert m.dropped(call) > 0.1
        assert not torch.equal(call.y[:, 0] == 0, call.y[:, 1] == 0)
        assert call.mask is None
    assert not torch.equal(m.seeded(run, model), trained)

    for layer in m.layers(model).values():
        layer.p = 0
    real = MASK.bool() if name in TEXT else ...
    torch.testing.assert_close(m.seeded(run, model)[real], trained[real])
    sd.detach(model)
    assert m.fingerprint(model) == before


@pytest.mark.parametrize("name", [*TEXT, "deberta-v2", "mpnet", "torch"])
def test_the_papers_form_gets_the_padding(name):
    (build, run), _ = ALL[name]
    model, attention = build(), name not in ("deberta-v2", "mpnet")
    sd.attach(model, m.PAPERS_FORM, attention=attention)
    calls = m.calls_in(model, run)
    assert [torch.equal(call.mask, MASK.bool()) for call in calls] == [True] * (6 if attention else 4)


def test_every_block_of_the_table_is_tested():
    with torch.device("meta"):
        seen = {class_names(type(module))[0] for case, _ in ALL.values() for module in case.build().modules()}
    seen.add(class_names(nn.TransformerDecoderLayer)[0])  # in test_other_tools.py
    assert {block for library in Library.__subclasses__() for block in library.families} <= seen


@pytest.mark.parametrize(
    "name",
    ["timm-pvt", "timm-vit", "vit", "bert", "distilbert", "modernbert", "deberta-v2", "mpnet", "torch"],
)
def test_attention_dropout_zeroes_tokens_at_each_site_and_learns(name):
    (build, run), layouts = ALL[name]
    model = build()
    keys = set(model.state_dict())
    sites = sd.attach(model, sd.AttentionDropout(WIDTH, 0.3, prefix=1))
    assert set(model.state_dict()) == keys | {f"{site}.structdrop.weight" for site in sites}
    calls = m.calls_in(model, lambda model: run(model)[..., 0].square().sum().backward())
    assert len(calls) == len(layouts)
    for call in calls:
        real = (
            MASK.bool()
            if isinstance(layouts[0], sd.Tokens)
            else torch.ones(call.x.shape[:2], dtype=torch.bool)
        )
        zeroed = (call.y == 0).all(2)
        assert not zeroed[~real].any()
        assert ((zeroed.sum(1) - 0.3 * real.sum(1)).abs() < 1.5).all()
    assert model.get_submodule(sites[0]).structdrop.weight.grad.any()


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: m.timm_vit(dynamic_img_size=True), {}),
        (lambda: m.transformer("vit", image_size=64), {"interpolate_pos_encoding": True}),
    ],
    ids=["timm", "transformers"],
)
def test_the_grid_follows_each_batch(build, options):
    model = build()
    sd.attach(model, sd.DropBlock(0.3, 2))
    forward = getattr(model, "forward_features", model)
    for height, width in [(4, 6), (6, 4), (3, 3)]:
        batch = m.images(16 * height, 16 * width)
        calls = m.calls_in(model, lambda _, batch=batch: forward(batch, **options))
        assert [call.layout for call in calls] == [sd.TokenGrid((height, width), 1)] * 4


def test_a_subclass_of_a_known_block_is_known():
    class Mine(nn.TransformerEncoderLayer):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model = Mine(WIDTH, HEADS, batch_first=True)
    assert sd.attach(model, m.PAPERS_FORM) == ["dropout1", "dropout2"]
    calls = m.calls_in(model, lambda model: model(m.tokens(), None, MASK == 0))
    assert [torch.equal(call.mask, MASK.bool()) for call in calls] == [True] * 2
