"""Layers and attention on `DTensor`s, against the same on whole tensors. Every rank runs each check."""

from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from structdrop._core.torch_internals import whole
from tests.support.every_layer import KINDS, WIDTH, P, Site

# The axes that docs/distributed.md says stay sharded. The other kinds are gathered on every axis.
STAY_SHARDED = {
    "ProbDropBlock": [0, 1],
    "Dropout": [0, 1, 2, 3],
    "Tokens": [0, 1],
    "AttentionMap": [0, 1],
    "AttentionDropout": [0],
}


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def spread(x, *placements, on=None):
    """A leaf `DTensor` with the value of `x`. Partial sums have terms that differ between the ranks."""
    on = mesh() if on is None else on
    if placements != (Partial(),):
        return distribute_tensor(x.detach().clone(), on, placements, src_data_rank=None).requires_grad_()
    own = torch.arange(x.numel()).view(x.shape) % on.size() == on.get_local_rank()
    return DTensor.from_local(x.detach() * own, on, placements).requires_grad_()


def of_every_rank(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.detach().contiguous())
    return parts


def results(function, *inputs, seed=1, weights=()):
    """The output, and the gradients of the inputs and the weights, all whole."""
    torch.manual_seed(seed)
    y = whole(function(*inputs))
    slope = torch.linspace(-1, 2, y.numel()).view(y.shape)
    return y.detach(), *map(whole, torch.autograd.grad((y * slope).sum(), [*inputs, *weights]))


def every_kind(samples=4, side=12):
    for name, kind in KINDS.items():
        torch.manual_seed(0)
        yield name, Site(name), (torch.rand(samples, *kind.sample_shape(side)) + 0.5).requires_grad_()


def check_replicas_and_partial_sums_give_the_unsharded_result():
    for _, site, x in every_kind():
        run = partial(results, site, weights=list(site.parameters()))
        for placement in (Replicate(), Partial()):
            assert_close(run(spread(x, placement)), run(x))
            assert site(spread(x, placement)).placements == (Replicate(),)


def check_replicas_get_one_mask_from_different_seeds():
    for name, _, x in every_kind():
        torch.manual_seed(dist.get_rank())
        site = Site(name)  # so a layer vector differs between the ranks too
        first, second = (site(spread(x, Replicate())).to_local() for _ in range(2))
        assert all(torch.equal(first, each) for each in of_every_rank(first))
        assert not torch.equal(first == 0, second == 0)


def check_shards_of_every_axis_and_of_uneven_lengths():
    for name, site, x in every_kind(samples=3, side=9):
        for axis in range(x.dim()):
            sharded = spread(x, Shard(axis))
            with torch.no_grad(), CommDebugMode() as communication:
                assert site(sharded.detach()).placements == (Shard(axis),)
            if axis not in STAY_SHARDED.get(name, []):
                run = partial(results, site, weights=list(site.parameters()))
                assert_close(run(sharded), run(x))
                continue
            assert communication.get_total_counts() == 0
            y, gradient = results(site, sharded)
            assert_close(gradient * x, y * torch.linspace(-1, 2, y.numel()).view(y.shape))
            assert all(0.1 < (part == 0).float().mean() < 0.6 for part in y.chunk(2, axis))
            if site.padded:
                assert torch.equal(y[..., -2:, :], x[..., -2:, :])


def check_equal_shards_get_different_masks_from_one_seed():
    for name, site, x in every_kind():
        for axis in STAY_SHARDED.get(name, []):
            torch.manual_seed(0)
            y = site.layer(DTensor.from_local(x, mesh(), [Shard(axis)])).to_local()
            assert len({each.eq(0).numpy().tobytes() for each in of_every_rank(y)}) == mesh().size()
            torch.manual_seed(0)
            assert_close(of_every_rank(y)[0], site.layer(x))


def check_other_options_keep_what_they_share():
    x = torch.rand(4, 4, 9, 9) + 0.5
    for axis in (0, 1):
        layer = sd.BatchDropBlock(P, share="batch", rescale="plane")
        assert_close(results(layer, spread(x, Shard(axis))), results(layer, x.requires_grad_()))
        dropped = sd.BatchDropBlock(P, rescale="plane")(spread(x, Shard(axis))).full_tensor() == 0
        assert torch.equal(dropped, dropped[:, :1].expand_as(dropped))
        assert not torch.equal(dropped[:2], dropped[2:])
    for layer, shape, axis in [
        (sd.ProbDropBlock(P, layout="NCL"), (2, 4, 30), 2),
        (sd.ProbDropBlock(P, layout="NHWC"), (2, 9, 9, 4), 1),
        (sd.ProbDropBlock(P, layout=sd.TokenGrid(6)), (2, 36, 4), 1),
        (sd.ProbDropBlock(P, layout=sd.Tokens(), causal=False), (2, 20, 8), 1),
        (sd.DropBlock(P, layout=sd.Tokens(), rescale="plane"), (20, 8), 0),
    ]:
        x = torch.rand(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        assert_close(results(layer, spread(x, Shard(axis))), results(layer, x))


def check_an_empty_shard_and_one_that_is_all_padding():
    for _, site, x in every_kind(samples=1):
        run = partial(results, site, weights=list(site.parameters()))
        assert_close(run(spread(x, Shard(0))), run(x))
    x, real = torch.ones(2, 16, WIDTH), (torch.arange(16) < 8).float().expand(2, -1)
    for mask in (real, spread(real, Shard(0))):
        y = sd.ProbDropBlock(P, layout=sd.Tokens())(spread(x, Shard(1)), mask).full_tensor()
        assert y[:, 8:].eq(1).all()
        assert not y[:, :8].all()


def check_a_layer_vector_gets_the_sum_of_the_shards_gradients():
    """At `p == 1` every token is dropped, so the mask does not depend on the sharding."""
    torch.manual_seed(0)
    x, weight = torch.randn(4, 6, WIDTH, requires_grad=True), torch.randn(WIDTH, requires_grad=True)
    drop = partial(sd.functional.attention_dropout, p=1.0)
    expected = results(drop, x, weight)
    assert expected[2].any()
    for vector in (weight, spread(weight, Replicate()), spread(weight, Shard(0))):
        assert_close(results(drop, spread(x, Shard(0)), vector), expected)


def check_meshes_of_two_dimensions():
    size = dist.get_world_size()
    for grid in (mesh(2, size // 2), mesh(size // 2, 2)):
        for name, site, x in every_kind():
            if name not in STAY_SHARDED:
                assert_close(results(site, spread(x, Shard(0), Shard(2), on=grid)), results(site, x))
                continue
            for placements, seed in [((Shard(0), Replicate()), dist.get_rank()), ((Shard(0), Shard(0)), 0)]:
                torch.manual_seed(seed)
                y = site(DTensor.from_local(x, grid, placements)).to_local()
                masks = {each.eq(0).numpy().tobytes() for each in of_every_rank(y)}
                assert len(masks) == (grid.size(0) if Replicate() in placements else size)


def check_a_rank_outside_the_mesh_is_told_so():
    x = spread(torch.ones(64), Shard(0), on=DeviceMesh("cpu", [0]))
    with pytest.raises(ValueError, match="not in the DTensor's mesh") if dist.get_rank() else nullcontext():
        assert sd.Dropout(0.5)(x).to_local().unique().tolist() == [0, 2]


def check_a_checkpoint_recomputes_the_mask():
    for _, site, x in every_kind():
        for placement in (Replicate(), Shard(0)):
            expected = results(site, spread(x, placement), seed=dist.get_rank())
            for reentrant in (False, True):
                torch.manual_seed(dist.get_rank())
                sharded = spread(x, placement)
                y = checkpoint(site, sharded, use_reentrant=reentrant).full_tensor()
                y.backward(torch.linspace(-1, 2, y.numel()).view(y.shape))
                assert_close((y, sharded.grad.full_tensor()), expected)


def check_functions_in_place_and_turned_off():
    torch.manual_seed(0)
    x = torch.rand(4, 4, 9, 9).contiguous(memory_format=torch.channels_last) + 0.5
    for function in (sd.functional.dropout, sd.functional.prob_drop_block, sd.functional.drop_block):
        sharded = spread(x, Shard(0))
        assert function(sharded, 0.0) is sharded
        assert function(sharded, P, training=False) is sharded
        expected = results(partial(function, p=P), sharded)
        assert_close(results(lambda x, f=function: f(x.clone(), P, inplace=True), sharded), expected)
        generator = torch.Generator().manual_seed(1)
        assert_close(results(partial(function, p=P, generator=generator), sharded, seed=2), expected)
        with pytest.raises(RuntimeError, match="leaf"):
            function(sharded, P, inplace=True)
    y = sd.ProbDropBlock(P)(DTensor.from_local(x, mesh(), [Shard(0)]))
    assert y.is_contiguous(memory_format=torch.channels_last)


def check_add_relu_gives_the_plain_steps():
    torch.manual_seed(0)
    layer, terms = sd.ProbDropBlock(P), torch.randn(2, 4, 4, 9, 9)
    plain = {"block": lambda x, r: layer((x + r).relu()), "branch": lambda x, r: (layer(x) + r).relu()}
    for placement in (Replicate(), Partial(), Shard(0), Shard(2)):
        sharded = [spread(each, placement) for each in terms]
        for where, steps in plain.items():
            fused = partial(sd.fused.add_relu, layer, where=where)
            assert_close(results(fused, *sharded), results(steps, *sharded))


def check_compiled_layers():
    layer = sd.ProbDropBlock(P, layout=sd.Tokens())
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    x = torch.rand(2, 16, WIDTH)
    for placement in (Replicate(), Shard(1)):
        run = partial(results, seed=dist.get_rank())
        assert_close(run(compiled, spread(x, placement)), run(layer, spread(x, placement)))


def attention_inputs(heads=4, shared=4):
    torch.manual_seed(0)
    shapes = [(2, heads, 12, 8), (2, shared, 12, 8), (2, shared, 12, 6), (1, 1, 12, 12)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def check_attention_on_replicas_samples_and_heads():
    real = (torch.arange(12) < torch.tensor([[12], [9]])).float()
    hooked = sd.ProbDropBlock(P)
    hooked.register_forward_hook(lambda *_: None)  # which makes it take the plain steps
    for layer in (sd.ProbDropBlock(P), hooked):
        attend = partial(sd.fused.attention, layer, attention_mask=real, enable_gqa=True)
        for heads, shared in [(4, 4), (3, 3), (4, 2), (4, 1), (6, 3)]:
            *tokens, bias = attention_inputs(heads, shared)
            for p, placement in [(P, Replicate()), (0.0, Shard(0)), (0.0, Shard(1))]:
                layer.p = p
                sharded = [spread(tokens[0], placement), *(spread(each, Replicate()) for each in tokens[1:])]
                assert_close(results(attend, *sharded, bias), results(attend, *tokens, bias))
        layer.p = P
        torch.manual_seed(0)
        sharded = [DTensor.from_local(each, mesh(), [Shard(1)]) for each in attention_inputs()[:3]]
        with CommDebugMode() as communication:
            out = attend(*sharded)
        assert communication.get_total_counts() == 0
        assert not torch.equal(*of_every_rank(out.to_local())[:2])
        expected = F.scaled_dot_product_attention(*map(whole, sharded))
        assert_close(sd.fused.attention(layer.eval(), *sharded).full_tensor(), expected)


def check_attention_refuses_shards_of_tokens():
    with pytest.raises(RuntimeError, match="all of a sequence"):
        sd.fused.attention(sd.Dropout(P), *(spread(each, Shard(2)) for each in attention_inputs()[:3]))
