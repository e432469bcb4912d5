"""The definition in plain torch, for any device. The other backends are tested against it."""

from functools import partial

from ..interface import Backend, Job, Launch
from . import blocks, causal, tokens


class Reference(Backend):
    def draw_mask(self, job: Job) -> Launch:
        return partial(blocks.draw_mask, job)

    def apply_mask(self, job: Job) -> Launch:
        return partial(blocks.apply_mask, job)

    def drop_rows(self, job: Job) -> Launch:
        return partial(causal.drop_rows, job)

    def drop_signals(self, job: Job) -> Launch:
        return partial(causal.drop_signals, job)

    find_padding = staticmethod(blocks.find_padding)
    copy_tokens = staticmethod(tokens.copy_tokens)
    choose_tokens = staticmethod(tokens.choose_tokens)
