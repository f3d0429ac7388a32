"""Where a tensor's bytes lie in a file, whatever the file's format."""

from dataclasses import dataclass
from pathlib import Path

from batching.errors import ModelError


@dataclass(frozen=True, slots=True)
class FileRange:
    """A FileRange locates one tensor's bytes, and reads them without mapping the file."""

    path: Path
    offset: int
    size_bytes: int

    def read(self) -> bytearray:
        data = bytearray(self.size_bytes)
        self.read_into(memoryview(data))
        return data

    def read_into(self, data: memoryview) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                is_complete = file.readinto(data) == len(data)
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error}") from None
        if not is_complete:
            raise ModelError(f"{self.path} was cut short while it was being read. Download it again.")
