"""A file's examples as tokens. They wait on the disk, so that only the job that trains has any in memory."""

import io
from array import array
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from batching.finetune.disk import append
from batching.types.training import Example

_ITEM_BYTES = array("i").itemsize


class Dataset:
    """It stores each example as its counts of spans and tokens, its spans, and its tokens. Its methods block."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets = array("q", [0])  # where each record starts, and where the last one ends
        self._unwritten = array("i")
        self.tokens = 0
        self.longest = 0  # example, in tokens

    def __len__(self) -> int:
        """In records. One has several examples where the template rewrites earlier turns."""
        return len(self._offsets) - 1

    @property
    def size_bytes(self) -> int:
        return self._offsets[-1]

    def add(self, record: list[Example]) -> None:
        before = len(self._unwritten)
        for example in record:
            self._unwritten.extend((len(example.taught), len(example.tokens)))
            self._unwritten.extend(chain(*((span.start, span.stop) for span in example.taught)))
            self._unwritten.extend(example.tokens)
            self.tokens += len(example.tokens)
            self.longest = max(self.longest, len(example.tokens))
        self._offsets.append(self.size_bytes + _ITEM_BYTES * (len(self._unwritten) - before))

    def flush(self) -> None:
        append(self._path, self._unwritten.tobytes())
        self._unwritten = array("i")

    def read(self, records: Iterable[int]) -> list[Example]:
        examples = []
        with self._path.open("rb") as file:
            for record in records:
                file.seek(self._offsets[record])
                while file.tell() < self._offsets[record + 1]:
                    span_count, token_count = _numbers(file, 2)
                    ends = _numbers(file, 2 * span_count)
                    examples.append(Example(_numbers(file, token_count), tuple(map(range, ends[::2], ends[1::2]))))
        return examples


def _numbers(file: io.BufferedReader, count: int) -> "array[int]":
    numbers = array("i")
    numbers.fromfile(file, count)
    return numbers
