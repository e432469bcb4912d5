"""The backend, as `interface.Backend` describes it."""

from .launch import apply_mask, drop
from .token_launch import choose_tokens, copy_tokens, find_padding

__all__ = ["apply_mask", "choose_tokens", "copy_tokens", "drop", "find_padding"]
