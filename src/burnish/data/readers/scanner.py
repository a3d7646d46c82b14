"""A buffered, seekable reader of a text file, which may be compressed."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from burnish.data.readers.row import MAX_ROW_LENGTH, RowLocation, create_length_error
from burnish.utils.errors import UserError, summarize_error
from burnish.utils.text import detect_encoding

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

File = Path | zipfile.Path
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile
_CHUNK_SIZE = 2**20


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    try:
        with file.open("rb") as stream:
            decompressor = DECOMPRESSORS.get(file.suffix.lower())
            yield decompressor(stream) if decompressor else stream
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or summarize_error(error)
        raise UserError(f"Cannot read {file}: {cause}.") from None


def _read_encoding_sample(stream: IO[bytes]) -> bytes:
    """Return the first non-ASCII chunk in the first 64 MB, ending at a character boundary."""
    for _ in range(64):
        sample = stream.read(_CHUNK_SIZE)
        if not sample.isascii() or b"\0" in sample or len(sample) < _CHUNK_SIZE:
            break
    if len(sample) == _CHUNK_SIZE:
        # Drop a last character that may be truncated. UTF-16 has zero bytes, and UTF-8 has none.
        if b"\0" not in sample:
            sample = sample[:-4] + re.sub(rb"[\xc0-\xff][\x80-\xbf]*\Z", b"", sample[-4:])
        elif 0xD8 <= sample[-2 if sample.startswith((b"\xfe\xff", b"\0")) else -1] <= 0xDB:
            sample = sample[:-2]
    stream.seek(0)
    return sample


class Scanner:
    """`text[offset:]` has been read but not consumed. All line endings are translated to `\\n`."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name, self.text, self.offset, self.line_number = name, "", 0, 1
        self._file = io.TextIOWrapper(stream, detect_encoding(_read_encoding_sample(stream), name))
        # Each pair is an index in `text` and the `tell()` cookie for that index.
        self._seek_points: list[tuple[int, int]] = []

    @property
    def location(self) -> RowLocation:
        return RowLocation(self.name, "line", self.line_number)

    def read_chunk(self) -> bool:
        """Append a chunk to the unconsumed text. Returns False at the end of the file."""
        remainder = self.text[self.offset :]
        if len(remainder) > MAX_ROW_LENGTH:
            raise create_length_error(self.location)
        chunk_cookie = self._file.tell()
        chunk_length = min(max(_CHUNK_SIZE, len(remainder)), MAX_ROW_LENGTH + 1 - len(remainder))
        try:
            chunk = self._file.read(chunk_length)
        except UnicodeDecodeError:
            raise UserError(
                f"{self.name} starts as {self._file.encoding}, but has another encoding somewhere "
                f"after line {self.line_number}. Save all of it as UTF-8."
            ) from None
        points = [(index - self.offset, cookie) for index, cookie in self._seek_points]
        consumed_points = [(index, cookie) for index, cookie in points if index <= 0]
        remaining_points = [(index, cookie) for index, cookie in points if index > 0]
        self._seek_points = consumed_points[-1:] + remaining_points
        self._seek_points.append((len(remainder), chunk_cookie))
        self.text, self.offset = remainder + chunk, 0
        return bool(chunk)

    def advance_to(self, offset: int) -> None:
        self.line_number += self.text.count("\n", self.offset, offset)
        self.offset = offset

    def consume_text(self, end: int) -> str:
        text = self.text[self.offset : end]
        self.advance_to(end)
        return text

    def read_lines(self) -> Iterator[str]:
        while True:
            if end := self.text.find("\n", self.offset) + 1:
                yield self.consume_text(end)
            elif not self.read_chunk():
                break
        if self.text:
            yield self.consume_text(len(self.text))

    def get_read_position(self) -> list[int]:
        """Return [a `tell()` cookie, the count of characters after it, the line number]."""
        index, cookie = next(
            point for point in reversed(self._seek_points) if point[0] <= self.offset
        )
        return [cookie, self.offset - index, self.line_number]

    def seek(self, read_position: list[int]) -> None:
        cookie, character_count, self.line_number = read_position
        self._file.seek(cookie)
        self._file.read(character_count)
        self.text, self.offset, self._seek_points = "", 0, []
