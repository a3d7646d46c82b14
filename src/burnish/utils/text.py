"""Detect the encoding of a user's file, and split long text into chunks."""

import re
from functools import cache
from pathlib import Path

import charset_normalizer

from burnish.utils.errors import UserError
from burnish.utils.terminal import print_warning

# The encodings of editors and spreadsheets. More single-byte code pages make detection unreliable.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# Any bytes decode as Windows-1252, so UTF-8 sequences and other alphabets are excluded by pattern.
_NOT_CP1252_PATTERN = re.compile(rb"[\xc2\xc3][\xa1-\xbf]|\xe2\x80[\x80-\xbf]|[\xa1-\xff]{5}|\0")
_MAX_SETTINGS_FILE_BYTES = 2**20
# Tokenizers use about 100 bytes of memory per character, so long texts are split into chunks.
CHUNK_CHARACTER_COUNT = 2**16
_LAST_WORD_END_PATTERN = re.compile(r"(?s).*\w(?= \w)|.*\S(?=\n)")


def detect_encoding(sample: bytes, name: str) -> str:
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=10, preemptive_behaviour=False
    )
    candidate_encodings = {codec for match in matches for codec in match.could_be_from_charset}
    best_match = matches.best()
    if "utf_8" in candidate_encodings and b"\0" not in sample[:4]:
        return "utf_8_sig"
    if best_match and best_match.encoding.startswith("utf") and (best_match.bom or b"\0" in sample):
        return best_match.encoding
    if "cp1252" in candidate_encodings and not _NOT_CP1252_PATTERN.search(sample):
        _warn_cp1252_once(name)
        return "cp1252"
    valid_text = sample.decode(errors="replace").partition("\ufffd")[0][-40:]
    raise UserError(
        f"{name} is not all in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8. "
        f"The first byte that is not UTF-8 follows {valid_text!r}."
    )


@cache
def _warn_cp1252_once(name: str) -> None:
    print_warning(f"{name} is read as Windows-1252. If its accents look wrong, save it as UTF-8.")


def read_text(path: Path) -> str:
    """Read a recipe or template file, in its detected encoding."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_SETTINGS_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MAX_SETTINGS_FILE_BYTES:
        raise UserError(f"{path} is over 1 MB, too large for a recipe or a template.")
    return content.decode(detect_encoding(content, str(path))).replace("\r\n", "\n")


def find_chunk_end(text: str, start: int) -> int:
    """Return the end index of the chunk at `start`: a word boundary, which no token spans."""
    max_end = start + CHUNK_CHARACTER_COUNT
    if max_end >= len(text):
        return len(text)
    match = _LAST_WORD_END_PATTERN.match(text, start + CHUNK_CHARACTER_COUNT // 2, max_end)
    return match.end() if match else max_end
