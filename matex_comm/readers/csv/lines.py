"""Bytes into whole lines, from any offset, for any line end and encoding."""

import re
from collections.abc import Iterable, Iterator
from typing import IO

from bs4.dammit import UnicodeDammit


def decode(raw: bytes, encoding: str = "utf-8") -> UnicodeDammit:
    """By the byte-order mark, or else by the first of these encodings that fits.

    Digits and separators are the same in every 8-bit encoding, so any of them serves.
    """
    return UnicodeDammit(raw, user_encodings=[encoding, "cp1252", "latin-1"])


def split(raw: bytes, encoding: str) -> list[str]:
    if not raw:
        return []
    text = str(decode(raw, encoding).unicode_markup)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\n").split("\n")


def pieces(
    file: IO[bytes], start: int, cuts: Iterable[int], encoding: str
) -> Iterator[tuple[int, bytes]]:
    """From `start` on, yield (offset, bytes) up to the first line end at or after each cut.

    Where a piece ends depends on its cut alone, so ranks agree on their borders without talking.
    The file is never sought backwards, which would make gzip start again.
    """
    ends = b"|".join(end.encode(encoding) for end in ("\r\n", "\n", "\r"))
    line = re.compile(b"(?:%s)*?(?:%s)" % (b"." * len("\n".encode(encoding)), ends), re.DOTALL)
    file.seek(start)
    buffer = b""
    for cut in cuts:
        at = cut - start
        if at < 0:  # the last line reached past this cut too
            yield start, b""
            continue
        ahead = 4096
        while True:
            wanted = at + ahead
            buffer += file.read(max(0, wanted - len(buffer)))
            match = line.match(buffer, at)
            # A match at the very end may be the first half of CRLF.
            if (match and match.end() < len(buffer) - 1) or len(buffer) < wanted:
                break
            ahead *= 2
        end = match.end() if match else len(buffer)
        yield start, buffer[:end]
        start, buffer = start + end, buffer[end:]
