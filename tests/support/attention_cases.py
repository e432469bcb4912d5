"""Cases of `fused.attention`, and the plain steps that they must agree with."""

import math
from dataclasses import dataclass, field

import torch
from torch.nn.functional import scaled_dot_product_attention

import structdrop as sd

MAP = sd.AttentionMap()

PAPER = {"causal": False, "max_saliency": math.inf}
LAYERS = {
    "ProbDropBlock": lambda: sd.ProbDropBlock(0.3, layout=MAP, **PAPER),
    "ProbDropBlock-batch": lambda: sd.ProbDropBlock(0.3, (7, 2), layout=MAP, rescale="batch", **PAPER),
    "ProbDropBlock-seeds": lambda: sd.ProbDropBlock(0.2, 1, layout=MAP, rate="seed", rescale="none", **PAPER),
    "ProbDropBlock-bounded": lambda: sd.ProbDropBlock(0.3, layout=MAP, causal=False, max_saliency=1.5),
    "causal": lambda: sd.ProbDropBlock(0.3, layout=MAP),
    "causal-unbounded": lambda: sd.ProbDropBlock(0.3, (7, 2), layout=MAP, max_saliency=math.inf),
    "causal-seeds": lambda: sd.ProbDropBlock(0.2, 1, layout=MAP, rate="seed", rescale="none"),
    "DropBlock": lambda: sd.DropBlock(0.3, layout=MAP),
    "DropBlock-plane": lambda: sd.DropBlock(0.3, layout=MAP, rescale="plane"),
    "BatchDropBlock": lambda: sd.BatchDropBlock(0.3, layout=MAP, rescale="plane"),
    "BatchDropBlock-batch": lambda: sd.BatchDropBlock(0.3, layout=MAP, share="batch"),
    "Dropout": lambda: sd.Dropout(0.3),
}


@dataclass(frozen=True)
class Case:
    samples: int = 2
    heads: int = 2
    queries: int = 37
    keys: int | None = None
    head: int = 16
    value_head: int | None = None
    key_heads: int | None = None
    padded: bool = False
    mask: str | None = None  # "boolean", "additive", "lowest" or "learned"
    mask_axes: str = "NHTS"  # the others have length 1
    options: dict = field(default_factory=dict)

    def arguments(self, dtype=torch.float32, device="cpu"):
        """Heads are interleaved, as a projection leaves them."""
        keys, key_heads = self.keys or self.queries, self.key_heads or self.heads
        shapes = {
            "query": (self.queries, self.heads, self.head),
            "key": (keys, key_heads, self.head),
            "value": (keys, key_heads, self.value_head or self.head),
        }
        arguments = {
            name: torch.randn(self.samples, *shape).to(device, dtype).transpose(1, 2).requires_grad_()
            for name, shape in shapes.items()
        }
        if self.mask:
            lengths = zip("NHTS", (self.samples, self.heads, self.queries, keys), strict=True)
            mask = self._mask([length if axis in self.mask_axes else 1 for axis, length in lengths], dtype)
            arguments["attn_mask"] = mask.to(device).requires_grad_(self.mask == "learned")
        if self.padded:
            real = torch.ones(self.samples, keys, dtype=torch.bool, device=device)
            real[0, 2 * keys // 3 :] = real[-1, :2] = real[-1, keys // 2] = False
            arguments["attention_mask"] = real
        return arguments | self.options | ({"enable_gqa": True} if self.key_heads else {})

    def _mask(self, shape, dtype):
        """A third of the queries see no key, if the mask has that axis."""
        visible = torch.rand(shape) > 0.3
        visible[:, :, 1::3] = False
        if self.mask == "boolean":
            return visible
        hidden = torch.finfo(dtype).min if self.mask == "lowest" else -torch.inf
        return torch.randn(shape).to(dtype).where(visible, hidden)


CASES = {
    "plain": Case(),
    "padded": Case(padded=True),
    "boolean": Case(mask="boolean", mask_axes="NTS"),
    "additive and padded": Case(mask="additive", padded=True),
    "lowest float": Case(mask="lowest", mask_axes="TS"),
    "learned": Case(mask="learned", mask_axes="HTS"),
    "learned by key": Case(mask="learned", mask_axes="NS"),
    "hidden queries": Case(mask="boolean", mask_axes="T"),
    "grouped": Case(heads=4, key_heads=2, options={"scale": 0.4}),
    "unequal": Case(queries=21, keys=70, head=5, value_head=19),
    "causal": Case(options={"is_causal": True}),
    "causal and unequal": Case(queries=45, keys=20, options={"is_causal": True}),
    "causal, padded and masked": Case(padded=True, mask="additive", options={"is_causal": True}),
    "tiny": Case(samples=3, queries=3, keys=4),
    "one token": Case(queries=1),
}


def can_run(layer, case):
    return not (layer.startswith("ProbDropBlock") and case.options.get("is_causal"))


def probabilities(query, key, attn_mask=None, attention_mask=None, is_causal=False, scale=None, **_):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    if attention_mask is not None:
        scores = scores.where(attention_mask[:, None, None, :] != 0, -torch.inf)
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    blind = scores.isneginf().all(3, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(3).masked_fill(blind, 0)


def plain_steps(layer, value, **arguments):
    weights, padding = probabilities(**arguments), arguments.get("attention_mask")
    weights = layer(weights) if isinstance(layer, sd.Dropout) else layer(weights, padding)
    return weights @ value.repeat_interleave(weights.shape[1] // value.shape[1], 1)


def torchs_own(_, query, key, value, scale=None, enable_gqa=False, **masks):
    """With no dropout."""
    attn_mask = masks.get("attn_mask")
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
    if masks.get("is_causal"):
        visible = visible.tril()
    if "attention_mask" in masks:
        visible = visible & masks["attention_mask"][:, None, None, :]
    if attn_mask is not None:
        visible = (
            attn_mask & visible if attn_mask.dtype == torch.bool else attn_mask.where(visible, -torch.inf)
        )
    return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=enable_gqa)


def outcome(function, layer, arguments, dtype=None, seed=1):
    """The output and each gradient, by name. What padded queries return is left out of both."""
    if dtype is not None:
        arguments = {name: _converted(each, dtype) for name, each in arguments.items()}
    torch.manual_seed(seed)
    out = function(layer, **arguments)
    assert out.isfinite().all()
    if "attention_mask" in arguments:
        out = out * arguments["attention_mask"][:, None, :, None]
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(out)
    learned = {name: each for name, each in arguments.items() if getattr(each, "requires_grad", False)}
    gradients = torch.autograd.grad(out, list(learned.values()), d_out)
    return {"out": out.detach(), **dict(zip(learned, gradients, strict=True))}


def _converted(value, dtype):
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    return value.detach().to(dtype).requires_grad_(value.requires_grad)


def exact_outcome(layer, arguments):
    with sd.use_backend("reference"):
        return outcome(plain_steps, layer, arguments, torch.float64)


def assert_agrees(layer, arguments, tolerance=1e-5):
    actual = outcome(sd.fused.attention, layer, arguments)
    expected = {name: each.to(actual[name].dtype) for name, each in exact_outcome(layer, arguments).items()}
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_as_accurate_as_torch(layer, arguments):
    """Against float64, each result's relative error is at most twice that of torch's attention."""
    ours = _errors(outcome(sd.fused.attention, layer, arguments), exact_outcome(layer, arguments))
    torchs = _errors(outcome(torchs_own, None, arguments), exact_outcome(sd.Dropout(0.0), arguments))
    assert all(ours[name] <= 2 * torchs[name] for name in ours), (ours, torchs)


def _errors(actual, exact):
    return {name: float((actual[name] - each).norm() / each.norm()) for name, each in exact.items()}
