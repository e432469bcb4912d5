"""The layers, and attached models, under torch's tracers and at inference."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import HEADS, MASK, WIDTH
from tests.support.every_layer import KINDS, Site

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")

each_layer = pytest.mark.parametrize("name", KINDS)


def sample(name):
    return torch.rand(4, *KINDS[name].sample_shape(12)) + 1


def leaves(graph):
    called = (graph.get_submodule(node.target) for node in graph.graph.nodes if node.op == "call_module")
    return [module for module in called if isinstance(module, sd.Layer)]


@each_layer
@pytest.mark.parametrize("alone", [False, True], ids=["in-a-model", "alone"])
def test_a_layer_is_a_leaf_of_fx_and_follows_its_mode_and_p(name, alone):
    layer, x = KINDS[name].make(), sample(name)
    graph = torch.fx.symbolic_trace((layer if alone else nn.Sequential(layer)).eval())
    assert graph(x) is x
    assert torch.equal(m.seeded(graph.train(), x), m.seeded(layer.train(), x))
    assert not graph(x).all()
    (leaf,) = leaves(graph)
    leaf.p = 0
    assert torch.equal(graph(x), x)


def test_fx_passes_on_the_padding():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([sd.DropBlock(0.5, layout=sd.Tokens()), sd.AttentionDropout(WIDTH)])

        def forward(self, x, mask):
            return self.layers[1](self.layers[0](x, mask), attention_mask=mask)

    y = torch.fx.symbolic_trace(Padded())(m.tokens(), MASK)
    assert y[MASK == 0].all()
    assert not y.all()


def test_fx_refuses_what_it_would_freeze():
    class Doubled(sd.DropBlock):
        def forward(self, x):
            return super().forward(x) * 2

    with pytest.raises(TypeError, match=r"tracing into Doubled.*leaf module"):
        torch.fx.symbolic_trace(nn.Sequential(Doubled()))
    with pytest.raises(TypeError, match=r"torch\.fx would freeze.*call a layer"):
        torch.fx.symbolic_trace(lambda x: sd.functional.drop_block(x, 0.1))


@pytest.mark.parametrize("name", ["DropBlock2d", "DropBlock3d"])
def test_torchvision_sees_one_node_for_compats_layer_as_for_its_own(name):
    import torchvision
    from torchvision.models.feature_extraction import get_graph_node_names

    for library in (torchvision.ops, sd.compat.torchvision):
        in_training, in_eval = get_graph_node_names(nn.Sequential(getattr(library, name)(0.5, 5)))
        assert len(in_training) == len(in_eval) == 2


@pytest.mark.parametrize("function", [sd.compat.torchvision.drop_block2d, sd.compat.timm.drop_block_2d])
def test_compats_functions_are_one_node(function):
    graph, x = torch.fx.symbolic_trace(lambda x: function(x, 0.3, 3)), sample("timm")
    assert [node.target for node in graph.graph.nodes if node.op == "call_function"] == [function]
    assert torch.equal(m.seeded(graph, x), m.seeded(lambda x: function(x, 0.3, 3), x))


def _torchvision(name):
    from torchvision import models

    if name == "resnet":
        return m.torchvision_resnet("BasicBlock"), "layer4"
    if name == "vgg":
        return nn.Sequential(models.vgg.make_layers([4, "M", 4])), "0"
    if name == "convnext":
        return models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)]), "features"
    if name == "swin":
        return models.SwinTransformer(
            [4, 4], WIDTH, [2], [HEADS], [4, 4], stochastic_depth_prob=0
        ), "features"
    return models.VisionTransformer(64, 16, 2, HEADS, WIDTH, WIDTH), "encoder.layers"


@pytest.mark.parametrize("where", ["block", "branch"])
@pytest.mark.parametrize("name", ["resnet", "vgg", "convnext", "swin", "vit"])
def test_torchvision_extracts_the_features_of_an_attached_model(name, where):
    from torchvision.models.feature_extraction import create_feature_extractor

    (model, node), x, seen = _torchvision(name), m.images(64, 64), []
    sites = sd.attach(model, sd.DropBlock(0.3, 2), where=where)
    extractor = create_feature_extractor(model, [node])
    if where == "block":  # any site that is itself a leaf, such as a ReLU, keeps its hook
        assert len(leaves(extractor)) == (0 if name == "vgg" else len(sites))
    model.get_submodule(node).register_forward_hook(lambda *call: seen.append(call[2]))
    for training in (True, False):
        m.seeded(model.train(training), x)
        for graph in (extractor, copy.deepcopy(extractor)):
            assert torch.equal(m.seeded(graph.train(training), x)[node], seen[-1])
    for layer in m.layers(model).values():
        layer.p = 0
    m.seeded(model.train(), x)
    assert not torch.equal(seen[0], seen[-1])


def test_a_traced_model_follows_each_grid_and_mask():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([m.Mixer(), m.Mixer()])

        def forward(self, x, mask):
            return self.blocks[1](self.blocks[0](x, mask), mask)

    images, text = m.Patches(), Text()
    for model, calls in [
        (images, [(m.images(32, 64),), (m.images(64, 32),)]),
        (text, [(m.tokens(), MASK), (m.tokens(), MASK.flip(0))]),
    ]:
        sd.attach(model, sd.DropBlock(0.3, 2))
        graph = torch.fx.symbolic_trace(model)
        for inputs in calls:
            assert torch.equal(
                *(m.seeded(lambda run, inputs=inputs: run(*inputs), run) for run in (graph, model))
            )


def test_fx_keeps_the_mask_of_a_site_inside_a_block():
    model = m.Tagger()
    sd.attach(model, sd.DropBlock(layout=sd.Tokens()), after="blocks.0")

    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.tagger = model

        def forward(self, x, mask):
            return self.tagger(x, mask)

    graph = torch.fx.symbolic_trace(Caller())
    for mask in (MASK, MASK.flip(0)):
        assert torch.equal(
            *(m.seeded(lambda run, mask=mask: run(m.tokens(), mask), each) for each in (graph, model))
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_fx_quantisation():
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    model, x = m.torchvision_resnet("BasicBlock"), m.images()
    sd.attach(model, sd.DropBlock(0.3, 2))
    m.on_images(model)
    with pytest.raises(TypeError, match='where="block"'):  # it would fold the sites' BatchNorms away
        quantize_fx.prepare_qat_fx(model, get_default_qat_qconfig_mapping(), (x,))
    sd.detach(model)
    sd.attach(model, sd.DropBlock(0.3, 2), where="block")
    prepared = quantize_fx.prepare_qat_fx(model, get_default_qat_qconfig_mapping(), (x,))
    assert [m.dropped(call) > 0.1 for call in m.calls_in(prepared, m.on_images)] == [True] * 4
    converted = quantize_fx.convert_fx(prepared.eval())
    assert torch.equal(converted(x), converted(x))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["DropBlock", "AttentionDropout"])
def test_export_in_training_mode_warns(name, strict, recwarn):
    model, x = nn.Sequential(KINDS[name].make()), sample(name)
    torch.compile(model, backend="eager", fullgraph=True)(x)
    torch.export.export(model.eval(), (x,), strict=strict)
    assert not [each for each in recwarn if "structdrop layer" in str(each.message)]
    with pytest.warns(UserWarning, match="exported in training mode.*eval mode first"):
        torch.export.export(model.train(), (x,), strict=strict)


has_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


@has_torchscript
@each_layer
def test_jit_trace_works_in_eval_mode_and_names_that_cure(name):
    model, x = Site(name), sample(name)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace .* call model\.eval\(\)"):
        torch.jit.trace(model, x)
    assert torch.equal(torch.jit.trace(model.eval(), x)(x), x)


@has_torchscript
def test_jit_script_names_the_cure():
    accelerated, attached = m.timm_model("resnet10t", drop_block_rate=0.1), m.timm_resnet()
    sd.accelerate(accelerated)
    sd.attach(attached, sd.DropBlock())
    for model in (accelerated, attached):
        with pytest.raises(RuntimeError, match=r"TorchScript cannot .* before structdrop\.accelerate"):
            torch.jit.script(model)


def test_dropout_is_torchs_and_every_layer_is_a_layer():
    layer = sd.Dropout(0.25, inplace=True)
    assert isinstance(layer, nn.Dropout)
    assert repr(pickle.loads(pickle.dumps(layer))) == "Dropout(p=0.25, inplace=True)"
    assert all(isinstance(kind.make(), sd.Layer) for kind in KINDS.values())

    model = nn.Sequential(nn.Dropout(0.5), sd.Dropout(0.5))
    assert sd.attach(model, sd.Dropout(0.1), after=nn.Dropout) == ["0"]


def test_monte_carlo_turns_on_the_layers_alone():
    model = m.timm_resnet()
    sd.attach(model, sd.DropBlock(0.3, 2), where="block")  # its branches start at zero
    model.eval().layer1[0].structdrop.train()
    modes, statistics = [each.training for each in model.modules()], copy.deepcopy(model.state_dict())

    def sample_and_fail():
        with sd.monte_carlo(model):
            assert [each for each in model.modules() if each.training] == list(m.layers(model).values())
            assert not torch.equal(m.on_images(model), m.on_images(model))
            raise KeyError

    with pytest.raises(KeyError):
        sample_and_fail()
    assert [each.training for each in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), statistics)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("how", ["attached", "attached-inside", "placed", "by-hand"])
def test_monte_carlo_on_torchs_encoder_with_padding(how):
    model = m.torch_encoder()
    if how == "placed":
        model.layers[1].dropout2 = sd.Dropout(0.3)
    else:
        sd.attach(model, sd.ProbDropBlock(0.3, 2), after="**.linear2" if how == "attached-inside" else None)
    run = partial(model.eval(), m.tokens()[:2], src_key_padding_mask=MASK[:2] == 0)
    real = MASK[:2] == 1
    with torch.no_grad():
        if how == "by-hand":
            for layer in m.layers(model).values():
                layer.train()
            first, second = run(), run()
        else:
            with sd.monte_carlo(model):
                first, second = run(), run()
    assert first.isfinite().all()
    assert not torch.equal(first[real], second[real])
    assert torch.backends.mha.get_fastpath_enabled()


def test_monte_carlo_reaches_attention_and_knows_each_grid():
    for case in (m.Case(lambda: m.transformer("bert"), m.on_text), m.Case(m.timm_vit, m.on_images)):
        model = case.build()
        sd.attach(model, sd.DropBlock(0.3, 2), attention=True)
        with sd.monte_carlo(model.eval()), torch.inference_mode():
            assert [m.dropped(call) > 0.1 for call in m.calls_in(model, case.run)] == [True] * 6


def test_monte_carlo_needs_layers_that_drop():
    with pytest.raises(ValueError, match="no structdrop layer"), sd.monte_carlo(nn.Dropout()):
        pass
    with pytest.warns(UserWarning, match="p=0"), sd.monte_carlo(sd.Dropout(0.0)):
        pass


def test_a_frozen_vector_that_should_learn_is_warned_of(recwarn):
    sd.AttentionDropout(WIDTH, learn=False)(m.tokens())
    sd.AttentionDropout(WIDTH).requires_grad_(False).eval()(m.tokens())
    assert not recwarn
    with pytest.warns(UserWarning, match="learn=True, but its vector is frozen"):
        sd.AttentionDropout(WIDTH).requires_grad_(False)(m.tokens())
