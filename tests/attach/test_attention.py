"""`attach(attention=True)` runs `fused.attention`, and forms the probabilities only for whoever asks."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from tests import attach_models as m
from tests.attach.test_families import ALL, TEXT, WITH_ATTENTION
from tests.attach_models import HEADS, IDS, MASK

FORMS_THEM_ITSELF = [name for name in WITH_ATTENTION if "swin" in name and "v2" in name]
OF_TRANSFORMERS = [name for name in WITH_ATTENTION if not name.startswith("timm")]


def _attached(model, layer=None):
    sd.attach(model, layer or sd.ProbDropBlock(0.3, 2), after=[], attention=True)
    return model


def _fused_calls(output):
    """How many the graph of `output` holds."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return sum("Attend" in node.name() for node in seen)


def _form_the_probabilities(model):
    for layer in m.layers(model).values():
        layer.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("name", WITH_ATTENTION)
def test_each_block_is_fused_and_agrees_with_the_plain_steps(name):
    (build, run), layouts = ALL[name]
    model = _attached(build())
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = True  # Swin's is off by default

    def on_real_tokens(model):
        return run(model)[MASK.bool() if name in TEXT else ...]

    assert _fused_calls(run(model)) == (0 if name in FORMS_THEM_ITSELF else len(layouts))
    output, gradients = m.gradients(model, on_real_tokens)
    _form_the_probabilities(model)
    assert _fused_calls(run(model)) == 0
    expected_output, expected = m.gradients(model, on_real_tokens)
    torch.testing.assert_close(output, expected_output)
    for weight, gradient in expected.items():
        # Rounding errors go with a gradient's largest element, which here may be over 100.
        largest = 1.0 if gradient is None else max(float(gradient.abs().max()), 1.0)
        torch.testing.assert_close(gradients[weight], gradient, rtol=0, atol=1e-5 * largest)


@pytest.mark.parametrize("name", OF_TRANSFORMERS)
def test_output_attentions_gives_what_was_attended_with(name):
    (build, _), _ = ALL[name]
    model = _attached(build())
    inputs, real = ((IDS, MASK), MASK.bool()) if name in TEXT else ((m.images(),), ...)
    asked = m.seeded(lambda model: model(*inputs, output_attentions=True), model)
    torch.testing.assert_close(asked[0][real], m.seeded(lambda model: model(*inputs), model)[0][real])
    assert len(asked.attentions) == 2
    for weights in asked.attentions:
        assert weights.shape[1:] == (HEADS, asked[0].shape[1], asked[0].shape[1])
        assert weights.requires_grad
        assert (weights[1] == 0).float().mean() > 0.1  # that sample has no padding


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gpt2_gives_them_though_it_withholds_the_keyword(checkpointed):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=m.WIDTH, n_layer=2, n_head=HEADS))
    _attached(model, sd.DropBlock(0.3, 2))
    if checkpointed:
        m.enable_checkpointing(model)
    asked = model(IDS, output_attentions=True)
    asked.logits.sum().backward()
    assert [each.shape for each in asked.attentions] == [(3, HEADS, 10, 10)] * 2
    assert _fused_calls(model(IDS).logits) == 2


def _siglip():
    """Its attention takes `output_attentions`, and does not hand it on to the attention function."""
    from transformers import SiglipVisionConfig, SiglipVisionModel

    sizes = {"hidden_size": m.WIDTH, "intermediate_size": 8, "image_size": 16, "patch_size": 4}
    config = SiglipVisionConfig(num_hidden_layers=2, num_attention_heads=HEADS, **sizes)
    return _attached(SiglipVisionModel(config)), torch.randn(2, 3, 16, 16)


def test_siglip_gives_them_only_to_the_calls_that_ask():
    model, x = _siglip()
    asked = model(x, output_attentions=True)
    assert [each.shape for each in asked.attentions] == [(2, HEADS, 16, 16)] * 2
    assert _fused_calls(asked[0]) == 0
    assert _fused_calls(model(x)[0]) == 2


def test_a_call_that_asked_for_them_does_not_hinder_torchs_checkpoints_in_later_calls():
    model, x = _siglip()
    expected = m.gradients(model, lambda model: model(x)[0])
    for block in model.modules():
        if type(block).__name__ == "SiglipEncoderLayer":
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    model.zero_grad()
    with pytest.raises(RuntimeError, match="apart from the call that was given its output_attentions"):
        model(x, output_attentions=True)[0].sum().backward()
    torch.testing.assert_close(m.gradients(model, lambda model: model(x)[0]), expected)


@pytest.mark.slow
def test_timms_blocks_share_a_graph():
    torch.compiler.reset()
    model, graphs = _attached(m.timm_vit(depth=3)), []
    expected = m.gradients(model, m.on_images)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    torch.testing.assert_close(m.gradients(model, m.on_images), expected)
    count = 1 if torch.__version__ >= "2.14" else 3  # as docs/models.md says
    assert ["structdrop.attention" in str(each.graph) for each in graphs] == [True] * count


def test_a_config_may_ask_for_the_probabilities():
    model = _attached(m.transformer("bert", attn_implementation="eager", output_attentions=True))
    assert len(model(IDS, MASK).attentions) == 2
    assert _fused_calls(model(IDS, MASK, output_attentions=False)[0]) == 2


@pytest.mark.parametrize("case", [ALL["roberta"][0], m.Case(m.timm_vit, m.on_images)], ids=["roberta", "vit"])
def test_a_gradient_penalty(case):
    model = _attached(case.build().double())

    def penalty(model):
        run = case.run if case.run is m.on_text else lambda model: model(m.images().double())
        output = run(model)[MASK.bool() if case.run is m.on_text else ...]
        gradients = torch.autograd.grad(
            m.weighted(output), list(model.parameters()), create_graph=True, allow_unused=True
        )
        return sum(each.square().sum() for each in gradients if each is not None).expand(2)

    fused = m.gradients(model, penalty)
    _form_the_probabilities(model)
    torch.testing.assert_close(fused, m.gradients(model, penalty))


def test_a_token_that_may_not_see_itself_is_still_seen():
    model = _attached(m.transformer("bert"), sd.DropBlock(0.0))
    mask = ~torch.eye(10, dtype=torch.bool).expand(3, 1, 10, 10)
    torch.testing.assert_close(model(IDS, mask)[0], model.eval()(IDS, mask)[0])


def test_a_decoder_with_a_cache_sees_all_earlier_tokens():
    model = _attached(m.transformer("bert", is_decoder=True), sd.DropBlock(0.0))
    cache = model(IDS[:, :9], use_cache=True).past_key_values
    torch.testing.assert_close(model(IDS[:, 9:], past_key_values=cache)[0], model(IDS)[0][:, 9:])


def test_timm_forms_the_probabilities_once_fused_attn_is_off():
    model = _attached(m.timm_vit())
    fused = m.seeded(m.on_images, model)
    model.blocks[0].attn.fused_attn = False
    mixed = m.seeded(m.on_images, model)
    assert _fused_calls(mixed) == 1
    torch.testing.assert_close(mixed, fused)


def test_timm_keeps_a_forward_that_another_library_put_there():
    model, calls = m.timm_vit(), []
    attention = model.blocks[0].attn
    own = attention.forward
    attention.forward = wrapper = lambda *args, **kwargs: calls.append(1) or own(*args, **kwargs)
    assert [m.dropped(call) > 0.1 for call in m.calls_in(_attached(model), m.on_images)] == [True] * 2
    sd.detach(model)
    assert calls == [1]
    assert attention.forward is wrapper


def test_a_replica_of_timms_attention_runs_its_own_weights():
    attention, x = _attached(m.timm_vit()).blocks[0].attn, torch.randn(2, 25, m.WIDTH)
    replica = attention._replicate_for_data_parallel()
    replica._modules["proj"] = nn.Identity()
    expected = m.seeded(lambda module: module(x), attention)
    torch.testing.assert_close(attention.proj(m.seeded(lambda module: module(x), replica)), expected)


def test_timms_layer_follows_its_own_mode():
    model = _attached(m.timm_vit()).eval()
    assert _fused_calls(m.on_images(model)) == 0
    for layer in m.layers(model).values():
        layer.train()
    assert _fused_calls(m.on_images(model)) == 2


def test_an_interrupt_leaves_torchs_attention_alone():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = _attached(m.timm_vit()), torch.randn(1, 2, 9, 4)
    expected = nn.functional.scaled_dot_product_attention(x, x, x)
    model.blocks[0].attn.qkv.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        m.on_images(model)
    assert torch.equal(nn.functional.scaled_dot_product_attention(x, x, x), expected)


def test_timms_attention_traces_with_its_layer_as_a_leaf():
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, sd.Layer) or super().is_leaf_module(module, name)

    attention = _attached(m.timm_swin()).layers[0].blocks[0].attn
    holder, x = nn.Sequential(attention), torch.randn(2, 16, m.WIDTH)
    traced = torch.fx.GraphModule(holder, Tracer().trace(holder))
    torch.testing.assert_close(*(m.seeded(lambda module: module(x), each) for each in (traced, holder)))


@pytest.mark.slow
def test_pretrained_roberta_learns_with_the_papers_set_up():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "FacebookAI/roberta-base"
    model = AutoModelForSequenceClassification.from_pretrained(name)
    sd.attach(model, sd.ProbDropBlock(0.1), after=nn.Dropout, attention=True)
    model.roberta.embeddings.requires_grad_(False)  # they would take a third of the time
    texts = ["A warm and funny film.", "I loved every minute of it.", "Dull.", "A waste of two long hours."]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    labels, steps = torch.tensor([1, 1, 0, 0]), 20
    optimizer = torch.optim.AdamW(model.parameters(), 3e-5, fused=True)
    schedule = sd.LinearSchedule(model.train(), steps)
    for _ in range(steps):
        loss = model(**batch, labels=labels).loss
        assert _fused_calls(loss) == 12
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        assert model.eval()(**batch, labels=labels).loss < 0.2  # chance is 0.69
