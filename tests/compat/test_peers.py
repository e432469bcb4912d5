"""The compat layers against the installed peers."""

import inspect
import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import structdrop as sd
from structdrop._backends.reference.draws import draws
from structdrop._ops import draw
from tests.support.processes import ROOT, python
from tests.support.targets import channels_last

PEERS = {"torchvision": "torchvision.ops", "timm": "timm.layers", "dropblock": "dropblock"}
NAMES = [f"{library}.{member}" for library in PEERS for member in getattr(sd.compat, library).__all__]
TORCHVISION, TIMM, DROPBLOCK = sd.compat.torchvision, sd.compat.timm, sd.compat.dropblock


def pair(name):
    """Ours and the peer's."""
    library, member = name.split(".")
    return getattr(getattr(sd.compat, library), member), getattr(pytest.importorskip(PEERS[library]), member)


@contextmanager
def our_draws(key, map):
    """Within it, a peer holds its own seed rate against our draws for `key`, each at its own position."""

    def uniform(leading):
        planes = torch.Size(leading).numel()
        return draws(key, range(planes), map.numel()).view(*leading, *map).double() / 2**32

    def bernoulli_(seeds, rate):
        # torchvision draws for the middle of the map only, and pads that.
        margins = [(whole - part) // 2 for whole, part in zip(map, seeds.shape[2:], strict=True)]
        middle = [slice(margin, whole - margin) for whole, margin in zip(map, margins, strict=True)]
        return seeds.copy_(uniform(seeds.shape[:2])[(..., *middle)] < rate)

    with (
        mock.patch.object(torch.Tensor, "bernoulli_", bernoulli_),
        mock.patch.object(torch, "rand", lambda samples, *_: uniform([samples])),
    ):
        yield


def assert_equals_the_peer(name, shape, *arguments, device="cpu", interleaved=False, **options):
    """Given the same draws, the outputs and gradients are the same at every position."""
    x, dy, key = torch.randn(shape), torch.randn(shape), torch.randint(2**62, ())

    def run(member, device):
        leaf = x.to(device, copy=True).requires_grad_()
        given = channels_last(leaf) if interleaved else leaf.clone()
        is_class = isinstance(member, type)
        y = member(*arguments, **options)(given) if is_class else member(given, *arguments, **options)
        assert (y is given) == options.get("inplace", False)
        return y.detach().cpu(), torch.autograd.grad(y, leaf, dy.to(device))[0].cpu()

    ours, theirs = pair(name)
    with mock.patch.object(draw, "_draw_key", return_value=key.to(device)):
        torch.manual_seed(1)
        actual = run(ours, device)
    with our_draws(key, x.shape[2:]):
        torch.manual_seed(1)  # for timm's noise
        expected = run(theirs, "cpu")
    assert 0 < (expected[1] == 0).sum() < x.numel()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


MAPS = [(12, 12), (7, 7), (9, 14), (5, 40), (1, 9), (4, 5), (70, 67)]
VOLUMES = [(7, 9, 8), (3, 10, 11)]


@pytest.mark.parametrize("block_size", [1, 2, 3, 4, 5, 7, 11])
@pytest.mark.parametrize(
    ("name", "maps"),
    [
        ("torchvision.DropBlock2d", MAPS),
        ("torchvision.DropBlock3d", VOLUMES),
        ("timm.DropBlock2d", MAPS),
        ("dropblock.DropBlock2D", MAPS),
        ("dropblock.DropBlock3D", VOLUMES),
    ],
)
def test_every_size_of_block_and_map(name, maps, block_size):
    for map in maps:
        if name.startswith("torchvision") and min(block_size, *map) % 2 == 0:
            for layer in pair(name):
                with pytest.raises(ValueError, match="is even"):
                    layer(0.3, block_size)(torch.ones(1, 1, *map))
        else:
            assert_equals_the_peer(name, (4 if map[0] > 64 else 150, 2, *map), 0.3, block_size)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("name", "map", "block_size"),
    [
        ("torchvision.DropBlock2d", (9, 12), 5),
        ("torchvision.DropBlock2d", (70, 67), 7),
        ("torchvision.DropBlock3d", (5, 6, 7), 3),
        ("timm.DropBlock2d", (3, 14), 4),
        ("dropblock.DropBlock2D", (9, 12), 4),
    ],
)
def test_every_backend(on, name, map, block_size, interleaved):
    assert_equals_the_peer(name, (2, 2, *map), 0.4, block_size, device=on.device, interleaved=interleaved)


@pytest.mark.parametrize("name", ["timm.DropBlock2d", "timm.drop_block_2d"])
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
def test_timms_options(name, flags):
    options = dict(zip(["with_noise", "inplace", "couple_channels", "scale_by_keep"], flags, strict=True))
    assert_equals_the_peer(name, (8, 3, 10, 13), 0.6, 4, 0.25, **options)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("eps", [0, 1e-6, 50.0])
@pytest.mark.parametrize(
    ("name", "map"), [("DropBlock2d", (8, 9)), ("drop_block2d", (8, 9)), ("drop_block3d", (5, 6, 7))]
)
def test_torchvisions_options(name, map, eps, inplace):
    assert_equals_the_peer(f"torchvision.{name}", (2, 3, *map), 0.3, 3, inplace=inplace, eps=eps)


@pytest.mark.parametrize("name", ["torchvision.DropBlock2d", "timm.DropBlock2d", "dropblock.DropBlock2D"])
def test_each_position_is_dropped_as_often_as_by_the_untouched_peer(name):
    count = 20_000
    ours, theirs = (
        (layer(0.3, 5)(torch.ones(count, 1, 8, 11)) == 0).double().mean(0) for layer in pair(name)
    )
    assert ((ours - theirs).abs() < 4.5 * (2 * theirs * (1 - theirs) / count).sqrt()).all()


@pytest.mark.parametrize("name", NAMES)
def test_signatures(name):
    def described(function):
        return [
            (each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()
        ]

    ours, theirs = pair(name)
    assert described(ours) == described(theirs)
    if isinstance(ours, type):
        assert described(ours.forward) == described(theirs.forward)


every_class = pytest.mark.parametrize("name", [name for name in NAMES if ".DropBlock" in name])


@every_class
def test_attributes(name):
    ours, theirs = (layer(0.25, 3) for layer in pair(name))
    public = {key: value for key, value in vars(theirs).items() if not key.startswith("_")}
    assert {key: getattr(ours, key) for key in public} == public
    assert not ours.state_dict()


@every_class
def test_attributes_set_later_take_effect(name):
    layer, x = pair(name)[0](0.0, 3), torch.ones(4, 2, *[9] * int(name[-2]))
    assert layer(x) is x
    setattr(layer, "p" if name.startswith("torchvision") else "drop_prob", 1.0)
    layer.block_size = 1
    assert not layer(x).any()
    assert layer.eval()(x) is x


COMPOSED = [TORCHVISION.DropBlock2d(0.2, 3, eps=1.0), TIMM.DropBlock2d(0.2, 3, with_noise=True)]
LAYERS = [TORCHVISION.DropBlock2d(0.2, 3), TIMM.DropBlock2d(0.2, 3), DROPBLOCK.DropBlock2D(0.2, 3)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layer", [*LAYERS, COMPOSED[0]], ids=str)
def test_half_precision_neither_overflows_nor_widens(layer, dtype):
    y = layer(torch.ones(128, 4, 32, 32, dtype=dtype))
    assert y.dtype == dtype
    assert y.double().mean().item() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("layer", LAYERS + COMPOSED, ids=str)
def test_a_dropped_nan_is_gone_the_format_is_kept_and_an_empty_batch_passes(layer):
    x = torch.full((4, 4, 16, 16), torch.nan).to(memory_format=torch.channels_last)
    y = layer(x)
    assert y.isfinite().double().mean() > 0.1
    assert y.stride() == x.stride()
    assert layer(x[:0]).shape == x[:0].shape


def test_everything_dropped_in_float16_leaves_a_finite_gradient_whatever_eps():
    x = torch.ones(4, 4, 16, 16, dtype=torch.float16, requires_grad=True)
    y = TORCHVISION.drop_block2d(x, 1.0, 1, eps=1e-3)
    assert not y.any()
    assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_a_seed_rate_past_one_drops_everything():
    assert not TIMM.drop_block_2d(torch.ones(2, 2, 7, 7), 0.9, 7, gamma_scale=2.0).any()


def test_switched_off_the_composed_layers_return_their_input_and_an_even_block_passes():
    x = torch.ones(2, 2, 8, 8)
    assert TIMM.drop_block_2d(x, 0.0, with_noise=True) is x
    assert TORCHVISION.drop_block2d(x, 0.0, 4, eps=1.0) is x
    assert TORCHVISION.drop_block2d(x, 0.3, 4, eps=1.0, training=False) is x


@pytest.mark.parametrize(("start", "stop", "steps"), [(0, 0.25, 7), (0.3, 0, 11), (0.1, 0.2, 1), (0, 1, 0)])
def test_the_linear_scheduler_gives_the_peers_rates(start, stop, steps):
    ours = DROPBLOCK.LinearScheduler(DROPBLOCK.DropBlock2D(0.5, 3), start, stop, float(steps))
    dropblock = pytest.importorskip("dropblock")
    theirs = dropblock.LinearScheduler(dropblock.DropBlock2D(0.5, 3), start, stop, steps)
    assert ours.drop_values == list(theirs.drop_values)
    for _ in range(steps + 2):
        ours.step(), theirs.step()
        assert (ours.i, ours.dropblock.drop_prob) == (theirs.i, theirs.dropblock.drop_prob)


def test_the_linear_scheduler_drives_a_layer_whose_rate_is_p():
    scheduler = DROPBLOCK.LinearScheduler(sd.DropBlock(0.0), 1, 1, 1)
    scheduler.step()
    assert not scheduler(torch.ones(1, 1, 4, 4)).any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TORCHVISION.DropBlock2d(1.5, 3), ValueError, r"p=1\.5"),
        (lambda: TORCHVISION.DropBlock2d(0.1, 0), ValueError, "block_size=0"),
        (lambda: TORCHVISION.DropBlock2d(0.1, 3, eps=-1), ValueError, "eps=-1"),
        (lambda: TORCHVISION.drop_block3d(torch.ones(1, 1, 5, 5), 0.1, 3), ValueError, r"\(N, C, D, H, W\)"),
        (lambda: TIMM.DropBlock2d(block_size=(3, 5)), TypeError, r"block_size=\(3, 5\)"),
        (lambda: TIMM.DropBlock2d(gamma_scale=float("nan")), ValueError, "gamma_scale=nan"),
        (lambda: TIMM.DropBlock2d(gamma_scale="1"), TypeError, "gamma_scale='1'"),
        (lambda: TIMM.DropBlock2d(with_noise="no"), TypeError, "with_noise='no'"),
        (lambda: TIMM.DropBlock2d(couple_chanels=False), TypeError, "couple_chanels .* couple_channels"),
        (lambda: TIMM.drop_block_2d(torch.ones(1, 1, 8, 8).long()), TypeError, "int64"),
        (lambda: DROPBLOCK.DropBlock2D(0.1, 3)(torch.ones(2, 8, 8)), ValueError, r"\(2, 8, 8\)"),
        (lambda: DROPBLOCK.LinearScheduler(torch.nn.ReLU(), 0, 0.1, 5), TypeError, "ReLU has no"),
        (lambda: DROPBLOCK.LinearScheduler(sd.DropBlock(), 0, 0.1, 2.5), ValueError, r"nr_steps=2\.5"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_option_that_timm_has_removed_is_taken_with_a_warning():
    with pytest.warns(UserWarning, match="batchwise has no effect"):
        TIMM.DropBlock2d(batchwise=True)


def test_layers_pickled_by_the_first_release_open():
    """Never remake this file; add a new one."""
    built = [
        TORCHVISION.DropBlock2d(0.2, 3, eps=0.5),
        TORCHVISION.DropBlock3d(0.3, 5, inplace=True),
        TIMM.DropBlock2d(0.4, 4, 0.5, couple_channels=False),
        DROPBLOCK.DropBlock3D(0.3, 2),
        DROPBLOCK.LinearScheduler(DROPBLOCK.DropBlock2D(0.2, 3), 0.1, 0.3, 3),
    ]
    stored = torch.load(ROOT / "tests/stored/compat-1.pt", weights_only=False)
    stored[-1].step(), built[-1].step()
    for layer, expected, axes in zip(stored, built, (2, 3, 2, 3, 2), strict=True):
        assert repr(layer) == repr(expected)
        assert (layer(torch.ones(4, 2, *[12] * axes)) == 0).any()


def test_no_peer_or_framework_is_imported():
    out, _ = python(
        "-c",
        "import sys, torch, structdrop as sd, structdrop.callbacks\n"
        "sd.accelerate(sd.compat.timm.DropBlock2d())\n"
        "sd.compat.torchvision.drop_block2d(torch.ones(1, 1, 5, 5), 0.1, 3)\n"
        "print(*sys.modules)",
    )
    assert not {*PEERS, "lightning", "transformers"} & set(out.split())


def test_the_migration_page_has_the_measured_table():
    from bench import drop_shares

    page = (ROOT / "docs/migration.md").read_text()
    for label, shares in drop_shares.rows(elements=2**19):
        (row,) = (line for line in page.splitlines() if line.startswith(f"| {label} |"))
        printed = [cell.strip() for cell in row.removeprefix(f"| {label} |").split("|")[:-1]]
        as_numbers = [None if cell == "error" else float(cell.rstrip("%")) / 100 for cell in printed]
        assert as_numbers == pytest.approx(shares, abs=0.015)
