"""Inputs for ProbDropBlock's causal forms, and for its bound."""

from functools import partial
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from structdrop import AttentionMap, Tokens
from structdrop.functional import prob_drop_block
from tests.support.samples import DTYPES

# Ways in which a sequence may lie in memory.
ARRANGEMENTS = {
    "contiguous": lambda x: x,
    "first axes swapped": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "last axes swapped": lambda x: x.mT.contiguous().mT,
    "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "cropped": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


class Sequence(NamedTuple):
    options: dict
    shape: tuple
    dtype: torch.dtype
    arrangement: str
    padded: bool

    @property
    def is_attention(self):
        return isinstance(self.options["layout"], AttentionMap)

    @property
    def token_axis(self):
        return 1 if isinstance(self.options["layout"], Tokens) else 2

    def random_input(self, device):
        """With outliers, so that the bound matters. Attention's is that of a causal model."""
        x = torch.randn(self.shape) ** 3
        x = x.abs().tril() if self.is_attention else x
        return x.to(device, self.dtype)

    def random_padding(self, device):
        tokens = self.shape[self.token_axis]
        return (torch.rand(self.shape[0], tokens) < 0.7).to(device) if self.padded else None

    def layer(self, real):
        return partial(prob_drop_block, attention_mask=real, **self.options)


@st.composite
def random_sequence(draw, longest=150):
    samples, heads, tokens = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(2, longest))
    row = draw(st.one_of(st.sampled_from([8, 32, 64, 128, 192]), st.integers(1, 150)))
    sizes = st.one_of(st.integers(1, 9), st.integers(1, 9), st.integers(10, 120))
    padded = draw(st.booleans())
    layout, shape = draw(
        st.sampled_from(
            [
                (Tokens(heads), (samples, tokens, heads * row)),
                (AttentionMap(), (samples, heads, tokens, tokens if padded else row)),
                ("NCL", (samples, heads * 3, tokens * draw(st.integers(1, 30)))),
            ]
        )
    )
    options = {
        "layout": layout,
        "block_size": draw(sizes if layout == "NCL" else st.one_of(sizes, st.tuples(sizes, sizes))),
        "rescale": draw(st.sampled_from(["plane", "plane", "batch", "none"])),
        "max_saliency": draw(st.sampled_from([None, None, 1.5, float("inf")])),
        **draw(
            st.sampled_from([{"p": 0.3}, {"p": 0.1}, {"p": 0.9}, {"p": 1.0}, {"p": 0.02, "rate": "seed"}])
        ),
    }
    arrangement = draw(st.one_of(st.just("contiguous"), st.sampled_from(list(ARRANGEMENTS))))
    return Sequence(options, shape, draw(st.sampled_from(DTYPES)), arrangement, padded)
