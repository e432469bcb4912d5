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
    group = torch.arange(groups, device=key.device)
    return _words_at(key, group & _LOW, group >> 32, _numbers(planes, key)[:, None])


def draws(key: Tensor, planes: range, size: int) -> Tensor:
    """A 32-bit draw for each element. Eight share a counter: each word serves as it is, then rotated."""
    return _by_element(words(key, planes, (size + 7) // 8))[..., :size]


def row_draws(key: Tensor, samples: range, planes: range, rows: range, size: int, run: int) -> Tensor:
    """`(samples, planes of each, rows, size)`. Each row begins a group. A run of rows shares its draws."""
    sample = _numbers(samples, key).view(-1, 1, 1, 1)
    first_word = _words_at(key, torch.zeros_like(sample), torch.full_like(sample, _LOW), sample)[..., 0]
    phase = first_word * run >> 32
    runs = (_numbers(rows, key)[:, None] + phase) // run
    group = torch.arange((size + 7) // 8, device=key.device)
    plane = _numbers(planes, key).view(len(samples), -1, 1, 1)
    return _by_element(_words_at(key, group, runs, plane))[..., :size]


def _numbers(numbers: range, key: Tensor) -> Tensor:
    return torch.arange(numbers.start, numbers.stop, device=key.device)


def _words_at(key: Tensor, first: Tensor, second: Tensor, last_two: Tensor) -> Tensor:
    return torch.stack(philox(key, [first, second, last_two & _LOW, last_two >> 32]), -1)


def _by_element(plain: Tensor) -> Tensor:
    return torch.stack([plain, (plain << 16 | plain >> 16) & _LOW], -1).flatten(-3)
