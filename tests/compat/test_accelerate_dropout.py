"""`accelerate(model, dropout=True)` keeps the model's method and rates, and makes them cheaper."""

import copy
import inspect
import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from bench.memory import is_not_among, saved_bytes
from structdrop._accelerate.attention import COMPILES
from structdrop._core.torch_internals import REPLICATE

TOKENS, WIDTH, HEADS = 64, 32, 4
BATCH = 4  # the smallest whose attention is taken over


class Attention(nn.Module):
    def __init__(self, p=0.3):
        super().__init__()
        self.p, self.qkv = p, nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=self.p * self.training)
        return out.transpose(1, 2).flatten(2)


class Text(nn.Module):
    """A transformers model that takes embeddings. The last quarter of each sample is padding."""

    def __init__(self, kind, **options):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": HEADS, "vocab_size": 8}
        config = transformers.AutoConfig.for_model(kind, **sizes, **options)
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, x):
        real = (torch.arange(x.shape[1]) < 0.75 * x.shape[1]).expand(x.shape[:2])
        return self.model(inputs_embeds=x, attention_mask=real).last_hidden_state


MODELS = {
    "own": Attention,
    "torch": partial(nn.TransformerEncoderLayer, WIDTH, HEADS, WIDTH, dropout=0.3, batch_first=True),
    "RoBERTa": partial(
        Text, "roberta", intermediate_size=WIDTH, attention_probs_dropout_prob=0.5, initializer_range=0.3
    ),
    "GPT-2": partial(Text, "gpt2", n_inner=WIDTH, attn_pdrop=0.5, initializer_range=0.3),
    "Llama": partial(
        Text, "llama", intermediate_size=WIDTH, num_key_value_heads=2, attention_dropout=0.5, head_dim=8
    ),
}
models = pytest.mark.parametrize("name", MODELS)


def pair(name):
    """The stock model, and an accelerated copy."""
    torch.manual_seed(0)
    stock = MODELS[name]().train()
    model = copy.deepcopy(stock)
    sd.accelerate(model, dropout=True)
    return stock, model


def tokens(batch=BATCH, length=TOKENS, **options):
    return torch.randn(batch, length, WIDTH, **options)


def fused_calls(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run()
    return sum(event.name in ("_AttendDirectly", "structdrop::attention") for event in profiler.events())


def seeded(model, *inputs):
    torch.manual_seed(1)
    return model(*inputs)


@models
def test_the_outputs_have_the_stock_models_distribution(name):
    stock, model = pair(name)
    draws = 400
    x = tokens(1).expand(draws, -1, -1)
    assert fused_calls(lambda: model(x[:BATCH])) == 1
    with torch.no_grad():
        (variance, mean), (stock_variance, stock_mean) = (torch.var_mean(m(x), 0) for m in (model, stock))
    # Each element's means differ by a normal error of this size. The errors are correlated within a token.
    z = (mean - stock_mean) / ((variance + stock_variance) / draws).sqrt()
    assert 0.8 < z.square().mean() < 1.25
    assert z.abs().max() < 5
    assert variance.sum() / stock_variance.sum() == pytest.approx(1, abs=0.03)


@models
def test_less_is_saved_and_nothing_else_changes(name):
    stock, model = pair(name)
    x = tokens()
    ours, theirs = (saved_bytes(partial(m, x), is_not_among(m.parameters())) for m in (model, stock))
    assert ours < 0.5 * theirs
    assert not any(type(module) is nn.Dropout for module in model.modules())
    assert [name for name, _ in model.named_modules()] == [name for name, _ in stock.named_modules()]
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(model.eval()(x), stock.eval()(x))


def test_a_saved_config_is_the_stock_models(tmp_path):
    for folder, each in zip("ab", pair("RoBERTa"), strict=True):
        each.model.save_pretrained(tmp_path / folder)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


@pytest.mark.parametrize("name", ["RoBERTa", "GPT-2"])
def test_it_follows_the_models_rates(name):
    stock, model = pair(name)
    x = tokens()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    torch.testing.assert_close(model(x), stock.eval()(x))
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.2
    assert fused_calls(lambda: model(x)) == 1


@pytest.mark.parametrize(
    "run",
    [
        lambda model: model(tokens(1, 16)),
        lambda model: model.double()(tokens(dtype=torch.float64)),
        lambda model: model(tokens(), torch.nn.attention.bias.causal_upper_left(TOKENS, TOKENS)),
        lambda model: sd.use_backend("reference")(model)(tokens()),
        lambda model: torch.func.vmap(model, randomness="different")(tokens()[None]),
    ],
    ids=["small", "float64", "a tensor subclass", "no kernels", "vmap"],
)
def test_a_call_that_is_not_served_is_torchs(run):
    import torch.nn.attention.bias

    stock, model = pair("own")
    assert torch.equal(seeded(run, model), seeded(run, stock))


def test_on_another_device_torchs_attention_stays():
    _, model = pair("own")
    assert fused_calls(lambda: model.to("meta")(tokens(device="meta"))) == 0
    assert fused_calls(lambda: model.to_empty(device="cpu")(tokens())) == 1


@pytest.mark.parametrize(
    ("options", "need_weights"),
    [({}, True), ({"add_bias_kv": True}, False), ({"add_zero_attn": True}, False)],
)
def test_a_multihead_attention_that_is_not_served_is_torchs(options, need_weights):
    stock, x = nn.MultiheadAttention(WIDTH, HEADS, 0.3, batch_first=True, **options), tokens()
    model = copy.deepcopy(stock)
    assert sd.accelerate(model, dropout=True) == {"": model}
    actual, expected = (seeded(partial(each, need_weights=need_weights), x, x, x) for each in (model, stock))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_view_that_needs_torchs_strides():
    class Flat(nn.Module):
        def forward(self, q):
            return F.scaled_dot_product_attention(q, q, q, dropout_p=0.1).view(-1, *q.shape[2:])

    model = Flat()
    sd.accelerate(model, dropout=True)
    assert fused_calls(lambda: model(torch.randn(BATCH, HEADS, TOKENS, 8))) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_dropout_still_takes_nested_tensors(layout):
    layer = nn.Dropout(0.5)
    sd.accelerate(layer, dropout=True)
    y = layer(torch.nested.nested_tensor([torch.ones(9, 8), torch.ones(5, 8)], layout=layout))
    assert set(torch.cat(y.unbind()).unique().tolist()) == {0, 2}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_masks_again_even_with_a_learned_bias(reentrant):
    _, model = pair("own")
    x, bias = tokens(requires_grad=True), torch.randn(TOKENS, TOKENS, requires_grad=True)

    def gradients(run):
        seeded(run, lambda x, bias: model(x, bias * 2), x, bias).square().sum().backward()
        found, x.grad, bias.grad = (x.grad, bias.grad), None, None
        return found

    expected = gradients(lambda function, *inputs: function(*inputs))
    torch.testing.assert_close(gradients(partial(checkpoint, use_reentrant=reentrant)), expected)


def test_an_attention_that_checkpoints_itself_stays():
    class Checkpointed(nn.Module):
        def forward(self, q):
            return checkpoint(F.scaled_dot_product_attention, q, q, q, None, 0.1, use_reentrant=False)

    with pytest.warns(UserWarning, match="Checkpointed has no nn.Dropout, attention or DropBlock"):
        assert sd.accelerate(Checkpointed(), dropout=True) == {}


def test_copies_run_with_their_own_weights():
    stock, model = pair("own")
    file, x = io.BytesIO(), tokens()
    torch.save(model, file)
    file.seek(0)
    for each in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.load(file, weights_only=False),
    ):
        assert torch.equal(seeded(each, x), seeded(model, x))
        assert inspect.signature(each.forward) == inspect.signature(stock.forward)
        nn.init.zeros_(each.qkv.weight), nn.init.zeros_(each.qkv.bias)
        assert not each(x).any()
    replica = getattr(model, REPLICATE)()
    replica.qkv = each.qkv
    assert not replica(x).any()
    assert model(x).any()


def test_a_second_call_and_our_own_layers_are_left_alone():
    _, model = pair("torch")
    model.extra = sd.ProbDropBlock(0.1)
    with pytest.warns(UserWarning, match="has no nn.Dropout"):
        assert sd.accelerate(model, dropout=True) == {}
    assert type(model.extra) is sd.ProbDropBlock


def test_by_default_dropout_stays():
    model = MODELS["torch"]()
    with pytest.warns(UserWarning, match="has no DropBlock"):
        sd.accelerate(model)
    assert type(model.dropout) is nn.Dropout
    with pytest.raises(TypeError, match="dropout="):
        sd.accelerate(model, dropout=0.1)


@pytest.mark.parametrize("name", ["torch", "RoBERTa"])
@pytest.mark.parametrize("attach_first", [False, True])
def test_an_attached_layer_takes_the_attention(name, attach_first):
    attached, _ = pair(name)
    model, x = copy.deepcopy(attached), tokens()
    attach = partial(sd.attach, layer=sd.DropBlock(0.3), attention=True)
    steps = [attach, partial(sd.accelerate, dropout=True)]
    for step in steps if attach_first else steps[::-1]:
        step(model)
    attach(attached)
    for module in (*model.modules(), *attached.modules()):
        if type(module) in (nn.Dropout, sd.Dropout):
            module.p = 0
    assert torch.equal(seeded(model, x), seeded(attached, x))


@pytest.mark.parametrize("name", ["torch", "RoBERTa", "GPT-2"])
@pytest.mark.parametrize("attach_first", [False, True])
def test_attach_replaces_the_same_dropout_and_detach_restores_it(name, attach_first):
    def rates(model):
        layers = ((name, each) for name, each in model.named_modules() if isinstance(each, nn.Dropout))
        return {name: each.p for name, each in layers if not isinstance(each, sd.DropBlock)}

    stock, _ = pair(name)
    model, before = copy.deepcopy(stock), rates(stock)
    steps = [partial(sd.attach, layer=sd.DropBlock(0.3)), partial(sd.accelerate, dropout=True)]
    steps[0](stock)
    for step in steps if attach_first else steps[::-1]:
        step(model)
    assert rates(model) == rates(stock) != before
    assert fused_calls(lambda: model(tokens())) == 1
    sd.detach(model)
    assert rates(model) == before
    assert fused_calls(lambda: model(tokens())) == 1


@pytest.mark.parametrize("name", ["own", "torch", "GPT-2"])
def test_it_compiles_to_one_graph(name):
    _, model = pair(name)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for x in (tokens(), tokens(length=72)):
        compiled(x)
        assert fused_calls(partial(compiled, x)) == int(COMPILES)
        if COMPILES:
            torch.testing.assert_close(seeded(compiled, x), seeded(model, x))


def test_a_swapped_dropout_takes_its_input_by_torchs_keyword():
    dropout, x = nn.Dropout(0.5), torch.ones(8, 64)
    sd.accelerate(dropout, dropout=True)
    outputs = []
    for arguments in ({"input": x}, {"x": x}):
        torch.manual_seed(0)
        outputs.append(dropout(**arguments))
    assert torch.equal(*outputs)
    assert outputs[0].unique().tolist() == [0, 2]
    assert dropout.eval()(input=x) is x
