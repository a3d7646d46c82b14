"""Samples in a temporary file. Nothing persists between runs, so nothing goes stale."""

import hashlib
import tempfile
import weakref
from array import array

import numpy as np

from burnish.data.readers.row import RowLocation
from burnish.data.sample import Sample, TokenSequence
from burnish.data.shared_prefixes import count_distinct_tokens
from burnish.utils.errors import UserError

_INDEX_FIELDS = (
    "offset",
    "length",  # The total of the sample's sequences.
    "labeled_count",  # Its sequences in preference data; otherwise 0.
    "max_length",
    "distinct_length",  # A shared prompt counts once.
    *("trained", "hash", "prompt_hash", "row", "file", "number"),
)
_INDEX_DTYPE = np.dtype([(name, np.int64) for name in _INDEX_FIELDS])


def hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content).digest()[:8], signed=True)


class SampleStore:
    """Stores the tokens on disk, and 96 bytes per sample in memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file_size = 0
        self._index = array("q")
        self._weights = array("d")
        # The (file, unit) pairs of the row locations. The index's "file" field is a position here.
        self._source_files: list[tuple[str, str]] = []
        self._source_file_ids: dict[tuple[str, str], int] = {}

    def add(
        self,
        sample: Sample,
        row_id: int,
        location: RowLocation,
        prompt_hash: int | None = None,
    ) -> None:
        """Append `sample`. Samples with the same `row_id` are held out together.

        `prompt_hash` defaults to the hash of the entire sample, as for plain text.
        """
        labels = [*zip(map(len, sample.sequences), sample.is_chosen, strict=False)]
        content = np.array(labels, np.int32).tobytes()
        content += b"".join(sequence.to_bytes() for sequence in sample.sequences)
        digest = hash_bytes(content if sample.weight == 1 else content + b"%r" % sample.weight)
        self._weights.append(sample.weight)
        file_id = self._source_file_ids.setdefault(location[:2], len(self._source_file_ids))
        if file_id == len(self._source_files):
            self._source_files.append(location[:2])
        self._index.extend(
            (
                self._file_size,
                sample.token_count,
                len(labels),
                sample.max_length,
                count_distinct_tokens([sample]),
                sample.trained_token_count,
                digest,
                digest if prompt_hash is None else prompt_hash,
                row_id,
                file_id,
                location.number,
            )
        )
        try:
            while content:
                byte_count = self._file.write(content)
                self._file_size += byte_count
                content = content[byte_count:]
        except OSError as error:
            raise UserError(
                f"Cannot write the prepared examples to {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a larger disk, or set stream."
            ) from None

    @property
    def index(self) -> np.ndarray:
        """One record per sample. `add` fails while a reference to this view exists."""
        return np.frombuffer(self._index, _INDEX_DTYPE)

    @property
    def weights(self) -> np.ndarray:
        return np.frombuffer(self._weights)

    def __len__(self) -> int:
        return len(self._index) // len(_INDEX_FIELDS)

    def __getitem__(self, index: int) -> Sample:
        record_start = index * len(_INDEX_FIELDS)
        offset, length, labeled_count = self._index[record_start : record_start + 3]
        self._file.seek(offset)
        labels = np.frombuffer(self._file.read(8 * labeled_count), np.int32).reshape(-1, 2)
        sequences = (
            TokenSequence.from_bytes(self._file.read(5 * sequence_length), self._weights[index])
            for sequence_length in labels[:, 0].tolist() or [length]
        )
        return Sample((*sequences,), (*labels[:, 1].astype(bool).tolist(),))

    def get_location(self, index: int) -> RowLocation:
        record_end = (index + 1) * len(_INDEX_FIELDS)
        file_id, number = self._index[record_end - 2 : record_end]
        return RowLocation(*self._source_files[file_id], number)
