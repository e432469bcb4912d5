"""Reads a user's text file, and decides which of its texts are held out."""

import hashlib
import re
import sys
import unicodedata
from pathlib import Path

# Unicode, and what Windows writes for western European languages, Cyrillic, Chinese, Japanese and Korean.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1251", "gb18030", "cp932", "cp949")


def read_lines(path: Path, encoding: str | None) -> list[str]:
    """The lines, without their ends. A separator such as U+2028 is part of a line, and does not end it."""
    return re.split(r"\r\n|\r|\n", read_text(path, encoding))


def read_aligned_lines(path: Path, encoding: str | None) -> list[str]:
    """For a file whose lines count. A stray CR among LFs is part of its line, as `wc -l` has it."""
    text = re.sub(r"\r+\n", "\n", read_text(path, encoding)).rstrip()
    if text.count("\r") <= text.count("\n"):
        return text.split("\n")
    if "\n" in text:
        line = text.count("\r", 0, text.index("\n")) + 1
        raise ValueError(
            f"most lines of {path} end in CR, but line {line} has an LF; use one kind of line end"
        )
    return text.split("\r")


def read_text(path: Path, encoding: str | None) -> str:
    from chardet import detect  # here, so that the recipes that read no text file run without it

    content = path.read_bytes()
    name = encoding or detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    if name is None:
        raise ValueError(f"{path} is not a text file; save it as one, or pass --encoding")
    try:
        text = content.decode(name)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} is not text in {name} ({error}); pass the right --encoding") from None
    if not encoding and not name.lower().startswith("utf") and not text.isascii():
        print(f"{path} is not Unicode, so it is read as {name}; --encoding changes that", file=sys.stderr)
    return text.replace("\N{BYTE ORDER MARK}", "")  # files that were joined have a mark each


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def folded(text: str) -> str:
    """The same string for texts that differ only in case, spacing or the way their letters are encoded."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def is_held_out(text: str, share: float) -> bool:
    """True for about that share of all texts. It depends on the text alone, so copies stay together."""
    digest = hashlib.sha256(folded(text).encode()).digest()
    return int.from_bytes(digest[:8], "big") < share * 2**64
