"""Reads sentence pairs from two aligned files: plain lines, or IWSLT's files with their tags."""

import html
import re
from pathlib import Path
from typing import NamedTuple

from .options import Options
from .text_files import folded, is_held_out, read_aligned_lines, tidy

HELD_OUT = 0.05

# IWSLT's test sets are XML, with a sentence in each <seg>. Its training files have lines about each talk.
SEGMENT = re.compile(r"<seg [^>]*>(.*)</seg>")
ABOUT_A_TALK = re.compile(r"\s*<(url|keywords|speaker|talkid|title|description)>")
SUBWORD_JOINT = re.compile(r"@@( |$)")  # as fairseq's prepared files have

Pair = tuple[str, str]  # a sentence and its translation


class Corpus(NamedTuple):
    train: list[Pair]
    test: list[Pair]
    left_out: int  # pairs with an empty side, and training pairs whose source sentence is tested


def load(options: Options) -> Corpus:
    train = read_pairs(options.source, options.target, options.encoding)
    if options.test:
        test = read_pairs(*options.test, options.encoding)
        count = len(train) + len(test)
    else:
        test = [pair for pair in train if is_held_out(pair[0], HELD_OUT)]
        count = len(train)
    test = [pair for pair in test if all(pair)]
    tested = {folded(source) for source, _ in test}
    train = [pair for pair in train if all(pair) and folded(pair[0]) not in tested]
    if not train or not test:
        raise ValueError(
            f"there are {len(train)} pairs to train on and {len(test)} others to test; "
            "add more, or pass two other files as --test"
        )
    return Corpus(train, test, count - len(train) - len(test))


def read_pairs(source: Path, target: Path, encoding: str | None) -> list[Pair]:
    sources, targets = (_sentences(path, encoding) for path in (source, target))
    if len(sources) != len(targets):
        raise ValueError(
            f"{source} has {len(sources)} sentences and {target} has {len(targets)}; "
            "give each line its translation on the same line of the other file"
        )
    return list(zip(sources, targets, strict=True))


def _sentences(path: Path, encoding: str | None) -> list[str]:
    lines = read_aligned_lines(path, encoding)
    segments = [html.unescape(found[1]) for line in lines if (found := SEGMENT.fullmatch(line.strip()))]
    sentences = segments or [line for line in lines if not ABOUT_A_TALK.match(line)]
    return [tidy(SUBWORD_JOINT.sub("", sentence)) for sentence in sentences]
