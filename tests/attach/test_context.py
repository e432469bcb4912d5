"""A site's padding and grid are those of its own call, or the call is refused."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import MASK

# torch's own remark on a reentrant checkpoint inside another, whose forward runs without gradients.
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")

REFUSAL = "attach cannot be sure"
MASKS = [MASK, MASK.flip(0), MASK.flip(1)]
SIZES = [(32, 64), (64, 32), (48, 48)]  # the first two have as many patches


def _on_images(model, batch):
    return model(m.images(*SIZES[batch]))


def _on_tokens(model, batch):
    return model(m.tokens().requires_grad_(), MASKS[batch])


def _on_torch(model, batch):
    return model(m.tokens().requires_grad_(), src_key_padding_mask=MASKS[batch] == 0)


def _on_text(model, batch):
    return m.on_text(model, MASKS[batch])


def _vit():
    return m.timm_vit(dynamic_img_size=True)


# How to build the model, where its sites and its blocks are, and how to run it on a batch.
MODELS = {
    "patches": (m.Patches, None, "blocks", _on_images),
    "patches-inside": (m.Patches, "**.mix", "blocks", _on_images),
    "vit": (_vit, None, "blocks", _on_images),
    "tagger": (m.Tagger, "blocks.*", "blocks", _on_tokens),
    "torch-inside": (m.torch_encoder, "**.linear2", "layers", _on_torch),
    "bert-inside": (lambda: m.transformer("bert", use_cache=False), nn.Dropout, "encoder.layer", _on_text),
    "deberta": (lambda: m.transformer("deberta"), None, "encoder.layer", _on_text),
}


@cache
def _attached(name):
    build, after, _, _ = MODELS[name]
    torch.manual_seed(0)
    model = build()
    sd.attach(model, m.PAPERS_FORM, after=after)
    return model


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner = inner
        self.reentrant = reentrant

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "inner" else getattr(self.inner, name)

    def forward(self, *args, **kwargs):
        return checkpoint(partial(self.inner, **kwargs), *args, use_reentrant=self.reentrant)


def _checkpoint(model, blocks, where, reentrant):
    """`where` holds any of "parts", "blocks", "stack" and "library". More than one nest."""
    if "parts" in where:
        for block in blocks:
            for name in {"feed", "mix", "mlp", "linear2"} & block._modules.keys():
                setattr(block, name, Checkpointed(getattr(block, name), reentrant))
    if "blocks" in where:
        for index, block in enumerate(blocks):
            blocks[index] = Checkpointed(block, reentrant)
    if "stack" in where and isinstance(blocks, nn.Sequential):
        model.blocks = nn.Sequential(Checkpointed(blocks, reentrant))
    if "library" in where and hasattr(model, "supports_gradient_checkpointing"):
        m.enable_checkpointing(model, reentrant)
    elif "library" in where and hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing()


def _on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _loss(name, model, batch):
    torch.manual_seed(batch)
    return m.weighted(MODELS[name][3](model, batch))


@cache
def _expected(name, batch):
    model = copy.deepcopy(_attached(name))
    _loss(name, model, batch).backward()
    return [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]


def _check(name, where, reentrant, batches, backwards, threads, compiled=False):
    """Runs the forwards in turn. `backwards` says after which of them each batch's backward comes."""
    model = copy.deepcopy(_attached(name))
    weights = list(model.parameters())
    blocks = model.get_submodule(MODELS[name][2])
    if compiled:
        torch.compiler.reset()
        for block in blocks:
            block.compile(backend="aot_eager", dynamic=False)
    _checkpoint(model, blocks, where, reentrant)
    call = _on_a_new_thread if threads else lambda function: function()
    losses = []
    for turn, batch in enumerate(batches):
        losses.append(call(partial(_loss, name, model, batch)))
        last = len(batches) - 1
        due = [loss for index, loss in enumerate(losses) if min(max(backwards[index], index), last) == turn]
        if due:
            call(sum(due).backward)
    for index, weight in enumerate(weights):
        expected = sum(_expected(name, batch)[index] for batch in batches)
        actual = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def _right_or_refused(**scenario):
    refusal = None
    try:
        _check(**scenario)
    except RuntimeError as error:
        refusal = str(error)
    if refusal is not None:
        assert REFUSAL in refusal
        assert scenario["where"], "only a checkpoint can part a site from its call"


SCENARIOS = {
    "name": st.sampled_from(list(MODELS)),
    "where": st.sets(st.sampled_from(["parts", "blocks", "stack", "library"])),
    "reentrant": st.booleans(),
    "batches": st.lists(st.integers(0, 2), min_size=2, max_size=3),
    "backwards": st.tuples(*[st.integers(0, 2)] * 3),
    "threads": st.booleans(),
}


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.fixed_dictionaries(SCENARIOS))
def test_the_gradient_is_right_or_the_call_is_refused(scenario):
    _right_or_refused(**scenario)


@pytest.mark.slow
@settings(max_examples=8, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.fixed_dictionaries(SCENARIOS))
def test_the_same_holds_with_compiled_blocks(scenario):
    _right_or_refused(**scenario, compiled=True)


TWO_BEFORE_ONE_BACKWARD = {"batches": [0, 1], "backwards": (1, 1), "threads": True}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("vit", ["library"]),
        ("patches", ["stack"]),
        ("patches-inside", ["blocks", "stack"]),
        ("torch-inside", ["blocks"]),
        ("bert-inside", ["library"]),
        ("deberta", ["library"]),
    ],
    ids=str,
)
def test_checkpoints_of_whole_blocks_are_never_refused(name, where, reentrant):
    _check(name, where, reentrant, **TWO_BEFORE_ONE_BACKWARD)


def test_a_checkpoint_that_leaves_out_the_mask_is_refused():
    with pytest.raises(RuntimeError, match=f"given its attention_mask, so {REFUSAL}"):
        _check("tagger", {"blocks"}, False, **TWO_BEFORE_ONE_BACKWARD)


@pytest.mark.slow
def test_compiled_blocks_in_checkpoints_serve_one_grid_and_refuse_two():
    _check("vit", {"library"}, False, [0, 0], (1, 1), threads=False, compiled=True)
    with pytest.raises(RuntimeError, match=f"{REFUSAL} of its grid"):
        _check("vit", {"library"}, False, [0, 1], (1, 1), threads=False, compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "bert-inside"])
def test_compiled_blocks_alone_are_never_refused(name):
    _check(name, set(), False, **TWO_BEFORE_ONE_BACKWARD, compiled=True)


@pytest.mark.slow
def test_a_compiled_method_knows_its_grid():
    torch.compiler.reset()
    model = copy.deepcopy(_attached("vit"))
    compiled = torch.compile(model.forward_features, backend="eager", fullgraph=True)
    for size in SIZES[:2]:
        outputs = [m.seeded(run, m.images(*size)) for run in (model.forward_features, compiled)]
        torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("name", ["bert-inside", "tagger", "vit"])
def test_two_threads_in_one_model_each_get_their_own(name):
    model, seen = copy.deepcopy(_attached(name)), {}
    in_step = threading.Barrier(2, timeout=30)

    def record(layer, args, kwargs):
        in_step.wait()  # so that both threads are inside every call at once
        context = args[1].tolist() if len(args) > 1 else kwargs["_layout"].size
        seen[threading.get_ident()].append(context)

    def run(batch):
        contexts = seen[threading.get_ident()] = []
        MODELS[name][3](model, batch)
        return contexts

    for layer in m.layers(model).values():
        layer.register_forward_pre_hook(record, with_kwargs=True)
    with ThreadPoolExecutor(2) as pool:
        for batch, contexts in enumerate(pool.map(run, (0, 1))):
            own = (
                tuple(side // 16 for side in SIZES[batch]) if name == "vit" else MASKS[batch].bool().tolist()
            )
            assert contexts == [own] * len(m.layers(model))


def test_a_call_that_fails_leaves_no_mask_behind():
    model = copy.deepcopy(_attached("tagger"))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(m.tokens()[..., :3], MASK)
    assert [call.mask for call in m.calls_in(model, lambda model: model.blocks(m.tokens()))] == [None] * 2


def test_detach_gives_back_the_checkpoint_function():
    model = copy.deepcopy(_attached("bert-inside"))
    m.enable_checkpointing(model)
    before = model.encoder.layer[0]._gradient_checkpointing_func
    m.on_text(model)
    sd.detach(model)
    assert model.encoder.layer[0]._gradient_checkpointing_func is before
