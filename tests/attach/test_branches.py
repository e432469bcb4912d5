"""Each residual branch of a hand-written block gets its site, and the first call in training checks that."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import HEADS, WIDTH

LAYER = sd.ProbDropBlock(0.3, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv, self.out = HEADS, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))


class Joint(Attention):
    def __init__(self):
        super().__init__()
        self.other_out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, other):
        y = F.scaled_dot_product_attention(*self.qkv(torch.cat([x, other], 1)).chunk(3, -1))
        return self.out(y[:, : x.shape[1]]), self.other_out(y[:, x.shape[1] :])


class AdaptiveNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, condition):
        shift, scale, gate = self.linear(condition)[:, None].chunk(3, -1)
        return self.norm(x) * (1 + scale) + shift, gate


def mlp(*end):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), *end)


class Parts(nn.Module):
    """Holds whatever the blocks below call."""

    def __init__(self):
        super().__init__()
        self.norm, self.ada, self.gate = nn.LayerNorm(WIDTH), AdaptiveNorm(), nn.Linear(WIDTH, WIDTH)
        self.deep_gate = mlp(nn.Linear(WIDTH, WIDTH), nn.Sigmoid())
        self.attn, self.joint, self.mlp = Attention(), Joint(), mlp()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList([mlp(), mlp()])
        self.act, self.add = nn.GELU(), AddNorm()


def stack(function):
    def forward(self, *args, **kwargs):
        return function(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(function)
    kind = type("Block", (Parts,), {"forward": forward})
    return nn.ModuleList([kind(), kind()])


def with_einops(self, x):
    from einops import rearrange

    y = rearrange(self.attn(rearrange(x, "n (a b) c -> (n a) b c", a=2)), "(n a) b c -> n (a b) c", a=2)
    return x + y


def adaptive(self, x):
    y, gate = self.ada(x, x.mean(1))
    return x + gate * self.attn(y)


def dense_experts(self, x):
    weights = self.router(x).softmax(-1)
    return x + (torch.stack([each(x) for each in self.experts], -1) * weights[..., None, :]).sum(-1)


def sparse_experts(self, x):
    weights, out = self.router(x).softmax(-1), torch.zeros_like(x)
    for index, expert in enumerate(self.experts):
        chosen = weights[..., index] > 0
        out[chosen] += weights[chosen][:, index, None] * expert(x[chosen])
    return x + out


def squeezed(self, x):
    y = self.attn(x)
    return x + y * F.relu6(self.gate(y.mean(1, keepdim=True)) + 3) / 6


def highway(self, x):
    gate = self.gate(x).sigmoid()
    return gate * self.attn(x) + (1 - gate) * x


def with_a_statistic(self, x):
    y = self.attn(x)
    self.loss = y.pow(2).mean()
    return self.norm(x.clone().add_(y, alpha=0.5))


def gated_by_its_branch(self, x):
    gate = self.gate(y := self.attn(x)).sigmoid()
    return gate * y + (1 - gate) * x


class AddNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.1)

    def forward(self, x, y, branch=None):
        return self.norm(x + self.dropout(y if branch is None else branch(x)))


BLOCKS = {
    "tanh gate": (
        lambda self, x: x + self.deep_gate[2](self.deep_gate[0](self.gate(x))).tanh() * self.attn(x),
        "attn",
    ),
    "gate from the branch": (gated_by_its_branch, "attn"),
    "inline mask": (lambda self, x: x + self.attn(torch.ones(x.size(1), x.size(1)).tril() @ x), "attn"),
    "add in a child": (lambda self, x: self.add(x, self.attn(x)), "add.dropout"),
    "call in a child": (lambda self, x: self.add(x, None, self.attn), "add.dropout"),
    "gate": (lambda self, x: x + self.gate(x).sigmoid() * self.attn(x), "attn"),
    "deep gate": (lambda self, x: x + self.deep_gate(x) * self.attn(x), "attn"),
    "linear gate": (lambda self, x: x + F.silu(self.gate(x)) * self.attn(x), "attn"),
    "lerp": (lambda self, x: torch.lerp(x, self.attn(x), 0.5), "attn"),
    "gated lerp": (lambda self, x: x.lerp(self.attn(x), self.deep_gate(x)), "attn"),
    "addcmul": (lambda self, x: torch.addcmul(x, self.gate(x), self.attn(x)), "attn"),
    "minus": (lambda self, x: x - self.attn(x), "attn"),
    "parallel": (lambda self, x: self.attn(x) + self.mlp(x) + x, "attn mlp"),
    "halves": (lambda self, x: x + torch.cat([self.attn(x)[..., :8], self.mlp(x)[..., :8]], -1), "attn mlp"),
    "einops": (with_einops, "attn"),
    "adaptive norm": (adaptive, "attn"),
    "dense experts": (dense_experts, "experts.0 experts.1"),
    "sparse experts": (sparse_experts, "experts.0 experts.1"),
    "squeezed": (squeezed, "attn"),
    "highway": (highway, "attn"),
    "statistic": (with_a_statistic, "attn"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_each_branch_gets_its_site(name):
    if name == "einops":
        pytest.importorskip("einops")
    forward, sites = BLOCKS[name]
    blocks = stack(forward)
    assert sd.attach(blocks, LAYER, exclude="1") == [f"0.{site}" for site in sites.split()]
    calls = m.calls_in(blocks, lambda blocks: blocks[0](m.tokens()))
    assert [m.dropped(call) > 0.1 for call in calls] == [True] * len(sites.split())


@pytest.mark.parametrize("order", [1, -1])
def test_both_streams_get_their_sites(order):
    def forward(self, x, text):
        y, of_text = self.joint(x, text)
        text = text + of_text
        return (x + y, text + self.mlp(text))[::order]

    blocks = stack(forward)
    assert sd.attach(blocks, LAYER, exclude="1") == ["0.joint", "0.joint.other_out", "0.mlp"]
    assert len(m.calls_in(blocks, lambda blocks: blocks[0](m.tokens(), m.tokens()[:, :7]))) == 3


def test_the_stream_need_not_be_the_first_argument():
    def forward(self, memory, x):
        x = x + self.attn(x)
        return x + self.joint(x, memory)[0]

    assert sd.plan(stack(forward), LAYER, exclude="1").sites == ["0.attn", "0.joint"]


def test_the_plan_names_a_part_that_is_on_no_branch():
    class Deferred(nn.Module):
        def __init__(self):
            super().__init__()
            self.attn, self.mlp = Attention(), mlp()

        def forward(self, x):
            x = x + self.attn(x)
            return self.mlp(x), x

    assert "mlp is on no branch" in str(sd.plan(nn.ModuleList([Deferred(), Deferred()]), LAYER))


def test_a_wrapper_of_an_mlp_is_a_block_if_it_also_wraps_attention():
    class Residual(nn.Module):
        def __init__(self, fn):
            super().__init__()
            self.fn = fn

        def forward(self, x):
            return x + self.fn(x)

    model = nn.Sequential(Residual(Attention()), Residual(mlp()), nn.Linear(WIDTH, 2))
    assert sd.plan(model, LAYER).sites == ["0.fn", "1.fn"]


def test_the_module_around_a_wrapper_may_do_the_adding():
    class PreNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.fn = nn.LayerNorm(WIDTH), Attention()

        def forward(self, x):
            return self.fn(self.norm(x))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([PreNorm(), mlp(), PreNorm(), mlp()])

        def forward(self, x):
            for layer in self.layers:
                x = x + layer(x)
            return x

    model = nn.Sequential(Transformer(), nn.Linear(WIDTH, 2))
    assert sd.plan(model, LAYER).sites == [f"0.layers.{index}" for index in range(4)]


def test_the_plan_says_that_a_branch_has_no_site():
    def forward(self, x):
        x = x + self.attn(x)
        return x + self.act(self.gate(self.act(x)))

    plan = sd.plan(stack(forward), LAYER)
    assert plan.sites == ["0.attn", "1.attn"]
    assert "may lack a site, since a branch ends in no module" in str(plan)


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: x + F.gelu(self.attn(x)), lambda self, x: x + torch.from_numpy(self.attn(x).numpy())],
    ids=["nonlinearity", "no branch"],
)
def test_a_transformer_is_never_given_the_residual_stream_by_default(forward):
    with pytest.raises(ValueError, match=r"branches of '0' .*after="):
        sd.plan(stack(forward), LAYER)
    assert sd.plan(stack(forward), LAYER, where="block").sites == ["0", "1"]


def post_norm(self, x):
    x = self.norm(x + self.attn(x))
    return x + self.mlp(x)


def as_a_branch(blocks, site):
    plan = sd.plan(blocks, LAYER, after=f"0.{site}").to_dict()
    plan["sites"][0]["at"] = "branch"
    sd.attach(blocks, plan)


@pytest.mark.parametrize("how", ["plain", "no_grad", "frozen", "reentrant"])
@pytest.mark.parametrize(
    ("forward", "site", "fault"),
    [
        (BLOCKS["gate"][0], "gate", "goes through sigmoid"),
        (adaptive, "ada", "goes through linear"),
        (adaptive, "ada.norm", "goes through linear"),
        (post_norm, "norm", ""),
        (with_a_statistic, "norm", "is returned"),
        (lambda self, x: x + self.gate(x.mean(1, keepdim=True)) * self.attn(x), "gate", "scales another"),
    ],
)
def test_a_site_that_ends_no_branch_is_an_error(forward, site, fault, how):
    blocks, x = stack(forward).requires_grad_(how != "frozen"), m.tokens().requires_grad_(how == "reentrant")
    as_a_branch(blocks, site)
    blocks.eval()[0](x)
    for _ in range(2):
        with (
            torch.set_grad_enabled(how != "no_grad"),
            pytest.raises(ValueError, match=rf"'0\.{site}' is not at the end.* {fault}.*after="),
        ):
            checkpoint(blocks.train()[0], x, use_reentrant=True) if how == "reentrant" else blocks.train()[0](
                x
            )
    assert not torch.overrides.has_torch_function((x,))


def test_what_really_ran_decides():
    def forward(self, x):
        y = self.attn(x)
        return x + (self.mlp(y) if self.training else y)

    blocks = stack(forward)
    sd.attach(blocks, LAYER)
    with pytest.raises(ValueError, match=r"'0\.attn' is not at the end"):
        blocks[0](m.tokens())


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_first_call_that_fails_leaves_nothing_behind(error):
    def forward(self, x, fails=False):
        if fails:
            raise error
        return x + self.attn(x)

    blocks = stack(forward)
    sd.attach(blocks, LAYER)
    with pytest.raises(error):
        blocks[0](m.tokens(), True)
    blocks[0](m.tokens())
    assert not torch.overrides.has_torch_function((m.tokens(),))


class CallsForward(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.blocks = stack(forward)

    def forward(self, x):
        for block in self.blocks:
            x = block.forward(x)
        return x


def test_a_module_that_is_called_by_its_forward_drops_or_is_an_error():
    model = CallsForward(post_norm)
    sd.attach(model, LAYER)
    assert len(m.calls_in(model, lambda model: model(m.tokens()))) == 4
    for model, where in [
        (CallsForward(post_norm), "block"),
        (CallsForward(lambda self, x: x + (self.attn.forward if self.training else self.attn)(x)), None),
    ]:
        sd.attach(model, LAYER, where=where)
        with pytest.raises(RuntimeError, match=r"dropped nothing.*module\.forward\(x\)"):
            model(m.tokens())


def test_a_model_that_was_compiled_before_attach_drops():
    model = CallsForward(post_norm)
    compiled = torch.compile(model, backend="eager")
    clean = compiled(m.tokens())
    sd.attach(model, LAYER)
    assert not torch.allclose(compiled(m.tokens()), clean)
    sd.detach(model)
    assert torch.equal(compiled(m.tokens()), clean)


def test_a_compiled_method_is_not_taken_for_a_fault():
    model = CallsForward(post_norm)
    sd.attach(model, LAYER)
    for block in model.blocks:
        block.forward = torch.compile(block.forward, backend="eager", fullgraph=True)
    assert not torch.allclose(model(m.tokens()), model.eval()(m.tokens()))


def test_an_inner_residual_loop_takes_linear_work():
    def calls_to_plan(depth):
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.attn, self.inner = Attention(), nn.ModuleList(mlp() for _ in range(depth))

            def forward(self, x):
                y = self.attn(x)
                for each in self.inner:
                    y = y + each(y)
                return x + y

        blocks, events = nn.ModuleList([Block(), Block()]), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            sd.plan(blocks, LAYER)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_to_plan(24) < 2.5 * calls_to_plan(12)
