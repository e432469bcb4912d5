"""The definition in plain torch, for any device. The other backends are tested against it."""

from .blocks import apply_mask, drop, find_padding
from .tokens import choose_tokens, copy_tokens

__all__ = ["apply_mask", "choose_tokens", "copy_tokens", "drop", "find_padding"]
