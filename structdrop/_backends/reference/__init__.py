"""The definition in plain torch, for any device. The other backends are tested against it."""

from functools import partial

from ..interface import Backend, Job, Launch
from . import blocks, tokens


class Reference(Backend):
    def draw_mask(self, job: Job) -> Launch:
        return partial(blocks.draw_mask, job)

    def apply_mask(self, job: Job) -> Launch:
        return partial(blocks.apply_mask, job)

    find_padding = staticmethod(blocks.find_padding)
    copy_tokens = staticmethod(tokens.copy_tokens)
    choose_tokens = staticmethod(tokens.choose_tokens)
