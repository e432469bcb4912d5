"""Attached models under tensor and context parallelism, against unsharded ones. Each rank runs these."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from structdrop._core.torch_internals import whole
from tests.pytorch.dtensors import mesh, of_every_rank, results, spread

P, WIDTH, HEAD, TOKENS = 0.3, 16, 4, 12


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.p = 0.0

    def forward(self, x):
        q, k, v = (each(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=self.p)
        return self.out(out.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention, self.mlp = Attention(), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


ROW_PARALLEL = ["*.attention.out", "*.mlp.down"]


def transformer():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def tokens():
    return torch.randn(2, TOKENS, WIDTH, generator=torch.Generator().manual_seed(0), requires_grad=True)


def parallelize(model, stream, local=True, local_heads=True):
    """`stream` is the placement of the residual stream: `Shard(1)` makes it sequence parallel."""
    columns = partial(ColwiseParallel, input_layouts=stream, use_local_output=local_heads)
    plan = {f"*.{name}": columns() for name in ("attention.q", "attention.k", "attention.v", "mlp.up")}
    plan |= {name: RowwiseParallel(output_layouts=stream, use_local_output=local) for name in ROW_PARALLEL}
    if stream.is_shard():
        plan |= {"*.norm?": SequenceParallel(use_local_output=local)}
    return parallelize_module(model, mesh(), plan)


def both_orders(layer, options, *arguments, **keywords):
    first, second = transformer(), parallelize(transformer(), *arguments, **keywords)
    for model in (first, second):
        torch.manual_seed(0)
        sd.attach(model, layer, **options)
    return parallelize(first, *arguments, **keywords), second


def unsharded(layer, options):
    model = transformer()
    torch.manual_seed(0)
    sd.attach(model, layer, **options)
    return model


def step(model, stream=None, local=True, seed=1):
    """The whole output and gradients, of a model that takes and gives the residual stream."""

    def run(x):
        if stream is None or not local:
            return model(x)
        return type(x).from_local(model(x.to_local()), mesh(), [stream])

    x = tokens() if stream is None else spread(tokens(), stream)
    return results(run, x, seed=seed, weights=[each for _, each in sorted(model.named_parameters())])


assert_near = partial(assert_close, rtol=1e-4, atol=1e-4)


def check_sites_on_row_parallel_linears_give_the_unsharded_result():
    torch.manual_seed(0)
    layers = sd.ProbDropBlock(P), sd.DropBlock(P), sd.AttentionDropout(WIDTH, P)
    options = {"after": ROW_PARALLEL}
    for layer in layers:
        expected = step(unsharded(layer, options))
        assert not torch.allclose(expected[0], transformer()(tokens()))
        streams = [(Replicate(), True), (Shard(1), True), (Shard(1), False)]
        for stream, local in streams:
            for model in both_orders(layer, options, stream, local):
                assert_near(step(model, stream, local), expected)


def check_a_parallel_causal_model_refuses_attention_dropout():
    class Causal(Attention):
        def forward(self, x):
            return self.out(self.v(x)).cumsum(1)

    model = transformer()
    for block in (each for each in model.modules() if isinstance(each, Block)):
        block.attention.__class__ = Causal
    parallelize(model, Replicate())
    with pytest.raises(ValueError, match="causal"):
        sd.attach(model, sd.AttentionDropout(WIDTH))


def check_sites_on_other_modules_give_the_unsharded_result():
    """The MLP returns an `AsyncCollectiveTensor`, and a column-parallel Linear shards of channels."""
    cases = [{}, {"where": "block"}, {"after": ["*.mlp", "*.mlp.up"]}]
    for options, layer in product(cases, [sd.ProbDropBlock(P), sd.DropBlock(P)]):
        for model in both_orders(layer, options, Replicate()):
            assert_near(step(model, Replicate()), step(unsharded(layer, options)))


def check_replicas_of_a_model_stay_equal_with_different_seeds_and_a_checkpoint():
    for model in both_orders(sd.ProbDropBlock(P), {"after": ROW_PARALLEL}, Replicate()):
        expected = results(model, tokens(), seed=dist.get_rank())
        assert all(torch.equal(each, expected[0]) for each in of_every_rank(expected[0]))
        checkpointed = partial(checkpoint, model, use_reentrant=False)
        assert_close(results(checkpointed, tokens(), seed=dist.get_rank()), expected)


def check_sequence_parallel_branches_give_the_unsharded_result_for_their_masks():
    for local in (True, False):
        for model in both_orders(sd.ProbDropBlock(P), {"after": ["*.attention", "*.mlp"]}, Shard(1), local):
            factors, plain = [], transformer()

            def record(layer, args, y, factors=factors):
                factor = (y / args[0]).detach()
                factors.append(
                    whole(factor) if hasattr(y, "placements") else torch.cat(of_every_rank(factor), 1)
                )

            for layer in (each for each in model.modules() if isinstance(each, sd.Layer)):
                layer.register_forward_hook(record)
            for branch in (each for each in plain.modules() if isinstance(each, (Attention, Mlp))):
                branch.register_forward_hook(lambda _, args, y, factors=factors: y * factors.pop(0))
            found = step(model, Shard(1), local)
            assert all(0.1 < (each == 0).float().mean() < 0.5 for each in factors)
            assert_near(found, step(plain))


def check_attention_sites_with_sharded_heads():
    options = {"after": [], "attention": True}
    expected = step(transformer())
    for local_heads in (True, False):
        for model in both_orders(sd.ProbDropBlock(0.0), options, Replicate(), local_heads=local_heads):
            assert_near(step(model, Replicate()), expected)
        for model in both_orders(sd.ProbDropBlock(P), options, Replicate(), local_heads=local_heads):
            y, *_ = step(model, Replicate(), seed=dist.get_rank())
            assert all(torch.equal(each, y) for each in of_every_rank(y))
            assert not torch.allclose(y, expected[0], atol=1e-2)


def check_schedules_monitor_and_detach_reach_a_parallel_model():
    options = {"after": [*ROW_PARALLEL, "*.mlp"], "attention": True}
    for model in both_orders(sd.ProbDropBlock(P), options, Replicate(), local_heads=False):
        with sd.monitor(model) as report:
            model(tokens())
        assert len(report) == 8
        assert all(0.15 < effect.dropped < 0.45 for effect in report.values())
        sd.LinearSchedule(model, 10)
        assert_near(step(model, Replicate()), step(transformer()))
        sd.detach(model)
        assert not any(isinstance(each, sd.Layer) for each in model.modules())


def check_a_site_comes_after_the_all_reduce_of_transformers_5_13():
    """That release shards a Linear into ordinary tensors, marks it, and adds the outputs up in a hook."""
    torch.manual_seed(0)
    plain, sharded = (nn.Sequential(nn.Linear(width, WIDTH, bias=False)) for width in (WIDTH, WIDTH // 2))
    sharded[0].weight = nn.Parameter(plain[0].weight.detach().chunk(2, 1)[dist.get_rank() % 2])
    sharded[0]._hf_tp_plan = "rowwise"
    sharded[0].register_forward_hook(lambda _, args, y: sum(of_every_rank(y)[:2]))
    outputs = []
    for model, x in [(plain, tokens()), (sharded, tokens().chunk(2, 2)[dist.get_rank() % 2])]:
        sd.attach(model, sd.ProbDropBlock(P, layout=sd.Tokens()), after="0")
        torch.manual_seed(1)
        outputs.append(model(x))
    assert_near(*outputs)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "vocab_size": 8}
    return transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))


def check_llama_gives_the_unsharded_result():
    plan = {f"layers.*.{name}": ColwiseParallel() for name in ("self_attn.[qkv]_proj", "mlp.[gu]*_proj")}
    plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    models = [llama(), llama(), parallelize_module(llama(), mesh(), plan)]
    for model in models:
        sd.attach(model, sd.ProbDropBlock(P))
        sd.attach(model, sd.ProbDropBlock(0.0), after=[], attention=True)
    parallelize_module(models[1], mesh(), plan)
    expected, *found = (
        results(lambda x, model=model: model(inputs_embeds=x).last_hidden_state, tokens()) for model in models
    )
    assert_near(found, [expected] * 2)


def in_context_parallel(function, x=None):
    x = (tokens() if x is None else x).detach()
    with context_parallel(mesh(), buffers=[x], buffer_seq_dims=[1]):
        torch.manual_seed(1)
        return function(x).detach().clone()


def check_context_parallelism_refuses_our_attention():
    own, routed = transformer(), llama()
    multihead = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, batch_first=True)
    for model in (own, routed, multihead):
        sd.attach(model, sd.ProbDropBlock(P), after=[], attention=True)
    calls = [own, lambda x: routed(inputs_embeds=x), multihead]
    calls += [
        lambda x, mode=mode: sd.fused.attention(sd.Dropout(P).train(mode), x, x, x) for mode in (True, False)
    ]

    def refused(call, x):
        """Caught inside the context, which in torch 2.11 does not clean up after an error."""
        with pytest.raises(RuntimeError, match="context parallelism"):
            call(x)
        return x

    for call in calls:
        in_context_parallel(partial(refused, call))
        call(tokens())


def check_context_parallelism_keeps_torchs_attention_under_accelerate():
    """With a rate that drops nothing, and enough tokens for `accelerate` to take the calls over elsewhere."""
    x = torch.randn(2, 256, WIDTH, generator=torch.Generator().manual_seed(0))
    own, multihead = Attention(), nn.MultiheadAttention(WIDTH, 4, 1e-12, batch_first=True)
    own.p = 1e-12
    for model, call in [(own, own), (multihead, lambda x: multihead(x, x, x, need_weights=False)[0])]:
        expected = in_context_parallel(call, x)
        assert not torch.allclose(expected, call(in_context_parallel(lambda x: x, x)), atol=1e-3)
        assert sd.accelerate(model, dropout=True)
        assert_close(in_context_parallel(call, x), expected)
