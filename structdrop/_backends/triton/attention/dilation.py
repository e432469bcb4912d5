"""Grows the causal form's seeds into blocks. Each row begins a word, so no bit can stray into another."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...._core.geometry import Geometry
from ...._core.masks import WORD
from . import scores


class RowPass(NamedTuple):
    """The bits, ORed with themselves moved by every pair of a shift in `down` and one in `along`."""

    down: tuple[int, ...]  # in rows
    along: tuple[int, ...]  # in keys
    neighbours: tuple[int, ...]  # the words, counted from a word, whose bits those shifts bring into it


def row_passes(geometry: Geometry) -> list[RowPass]:
    """The geometry's passes, with the last one across rows and the first along them joined into one.

    Bits move down before they move along. So with `is_causal`, none crosses a hidden key on its way to a
    visible one, and the words that hold only hidden keys can be skipped.
    """
    downs, alongs = (
        [(0, *each.shifts) for each in geometry.passes if each.axis == axis] or [(0,)] for axis in (1, 0)
    )
    pairs = [(down, (0,)) for down in downs[:-1]] + [(downs[-1], alongs[0])]
    pairs += [((0,), along) for along in alongs[1:]]
    return [RowPass(down, along, _neighbours(along)) for down, along in pairs]


def _neighbours(shifts: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted({(bit - shift) // WORD for shift in shifts for bit in (0, WORD - 1)}))


@triton.jit
def _words_in_use(row, words_a_row, CAUSAL: tl.constexpr):
    """How many of a row's words have a visible key. The seeds' later words may never have been written."""
    return tl.minimum(words_a_row, (row >> 5) + 1) if CAUSAL else words_a_row


@triton.jit
def _shifted(word, PLACES: tl.constexpr):
    if PLACES <= -32 or PLACES >= 32:
        return tl.zeros_like(word)
    elif PLACES < 0:
        return word >> -PLACES
    else:
        return word << PLACES


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def row_dilate_kernel(
    source_ptr, target_ptr, real_ptr, heads, queries, keys,
    DOWN: tl.constexpr, ALONG: tl.constexpr, NEIGHBOURS: tl.constexpr,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """One of `row_passes`. The last is given `real`, and clears the rows that are padding."""
    plane, sample, _, part = scores.locate(0, tl.cdiv(queries, ROWS), heads)
    first_row = part * ROWS
    words_a_row = tl.cdiv(keys, 32)
    start = (plane * queries + first_row) * words_a_row
    offsets = tl.arange(0, ROWS)[:, None]
    rows = first_row + offsets
    real_rows = scores.is_real(real_ptr, sample, rows, queries)
    end = tl.cdiv(_words_in_use(first_row + ROWS - 1, words_a_row, CAUSAL), WORDS) * WORDS
    for first in range(0, end, WORDS):
        word = first + tl.arange(0, WORDS)[None, :]
        at = offsets * words_a_row + word
        grown = tl.zeros((ROWS, WORDS), tl.uint32)
        for n in tl.static_range(len(NEIGHBOURS)):
            column = tl.zeros((ROWS, WORDS), tl.uint32)
            for d in tl.static_range(len(DOWN)):
                row = rows - DOWN[d]
                in_use = tl.where((row >= 0) & real_rows, _words_in_use(row, words_a_row, CAUSAL), 0)
                exists = (word + NEIGHBOURS[n]).to(tl.uint32) < in_use.to(tl.uint32)
                source = source_ptr + (start - DOWN[d] * words_a_row.to(tl.int64))
                column |= tl.load(source + at + NEIGHBOURS[n], exists, 0).to(tl.uint32)
            for a in tl.static_range(len(ALONG)):
                grown |= _shifted(column, ALONG[a] + 32 * NEIGHBOURS[n])
        tl.store(target_ptr + start + at, grown, (rows < queries) & (word < words_a_row))
    if CAUSAL:  # no kernel reads the rest, but an operator's outputs must be the same in every run
        for first in range(end, words_a_row, WORDS):
            word = first + tl.arange(0, WORDS)[None, :]
            exists = (rows < queries) & (word < words_a_row)
            tl.store(target_ptr + start + (offsets * words_a_row + word), 0, exists)
