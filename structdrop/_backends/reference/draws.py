"""Random bits, as a function of the key and a position."""

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def philox(key: Tensor, counter: list[Tensor]) -> list[Tensor]:
    """Philox4x32-7. Words are held in int64, whose products wrap around and so keep all 64 bits."""
    k0, k1 = key & _LOW, (key >> 32) & _LOW
    c0, c1, c2, c3 = counter
    for _ in range(7):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = ((b >> 32) ^ c1 ^ k0) & _LOW, b & _LOW, ((a >> 32) ^ c3 ^ k1) & _LOW, a & _LOW
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def words(key: Tensor, planes: range, groups: int) -> Tensor:
    """`(planes, groups, 4)`: the words of each counter (group, plane)."""
    return _words_at(key, planes, torch.arange(groups, device=key.device))


def _words_at(key: Tensor, planes: range, group: Tensor) -> Tensor:
    plane = torch.arange(planes.start, planes.stop, device=key.device).view(-1, *[1] * group.dim())
    return torch.stack(philox(key, [group & _LOW, group >> 32, plane & _LOW, plane >> 32]), -1)


def draws(key: Tensor, planes: range, size: int) -> Tensor:
    """A 32-bit draw for each element. Eight share a counter: each word serves as it is, then rotated."""
    return _by_element(words(key, planes, (size + 7) // 8))[..., :size]


def row_draws(key: Tensor, planes: range, rows: range, size: int) -> Tensor:
    """`(planes, rows, size)`. Each row begins a group, and its number is the counter's second word."""
    row = torch.arange(rows.start, rows.stop, device=key.device)[:, None]
    group = torch.arange((size + 7) // 8, device=key.device)
    return _by_element(_words_at(key, planes, row << 32 | group))[..., :size]


def _by_element(plain: Tensor) -> Tensor:
    return torch.stack([plain, (plain << 16 | plain >> 16) & _LOW], -1).flatten(-3)
