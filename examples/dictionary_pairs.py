"""Writes the example sentences of Debian's trans-de-en as two aligned files, for translate.py.

They are from the Ding dictionary, by Frank Richter and others at TU Chemnitz, under the GPL, 2 or later.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

DICTIONARY = Path("/usr/share/trans/de-en")
# A capital, 3 to 8 words and a full stop or its like, with none of the dictionary's marks.
SENTENCE = re.compile(r"(?=[A-ZÄÖÜ])([\w’',-]+ ){2,7}[\w’'-]+[.?!]")  # noqa: RUF001
NOTE = re.compile(r" *\[.*?\]")  # such as [coll.]


def sentence_pairs(line: str) -> Iterator[tuple[str, str]]:
    """A line is `German :: English`. Bars part its entries, and semicolons the wordings of an entry."""
    german, _, english = line.partition(" :: ")
    for entries in zip(german.split(" | "), english.split(" | "), strict=False):
        source, target = (NOTE.sub("", entry).split("; ")[0] for entry in entries)
        if SENTENCE.fullmatch(source) and SENTENCE.fullmatch(target):
            yield source, target


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for pairs.de and pairs.en")
    parser.add_argument("--dictionary", type=Path, default=DICTIONARY)
    options = parser.parse_args(argv)
    if not options.dictionary.is_file():
        sys.exit(f"{options.dictionary} is missing; run: apt install trans-de-en")
    if options.folder.exists():
        sys.exit(f"{options.folder} exists; pass a new folder")
    lines = options.dictionary.read_text("utf-8").split("\n")
    pairs = list(dict.fromkeys(pair for line in lines for pair in sentence_pairs(line)))
    options.folder.mkdir(parents=True)
    for side, name in enumerate(["pairs.de", "pairs.en"]):
        (options.folder / name).write_text("".join(f"{pair[side]}\n" for pair in pairs), "utf-8")
    print(f"{len(pairs)} pairs are in {options.folder}")


if __name__ == "__main__":
    main()
