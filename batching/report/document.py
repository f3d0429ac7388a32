"""The report's text, written line by line to its file and to the terminal, without private data."""

import getpass
import re
import socket
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TextIO
from urllib.parse import urlsplit

from batching.report.messages import Verdict
from batching.report.parts import ROOT

ALL_RIGHT, SOMETHING_WRONG, INCOMPLETE = 0, 1, 3  # argparse exits with 2


class Redactor:
    """It replaces the folders and names that tracebacks and errors give away."""

    def __init__(self, peer: str | None) -> None:
        folders = {
            "<home>": Path.home(),
            "<temp>": Path(tempfile.gettempdir()),
            "<python>": Path(sys.base_prefix),
            "<environment>": Path(sys.prefix),
            "<batching>": ROOT,
        }
        private: dict[str, str] = {socket.gethostname(): "<host>"}
        with suppress(OSError, KeyError):  # a container's user may have no name
            private[getpass.getuser()] = "<user>"
        private.pop("batching", None)  # the Docker image's user
        for label, folder in folders.items():
            if folder.name:
                private[str(folder)] = private[str(folder.resolve())] = label
        if peer:
            address = urlsplit(peer)
            private |= dict.fromkeys(filter(None, (peer, address.hostname, address.password)), "<peer>")
        self._labels = private
        longest_first = sorted(filter(None, private), key=len, reverse=True)
        self._pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, longest_first))})(?![^\W_])")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._labels[found[0]], text)


class Document:
    """It flushes each result as it comes, so that the file is of use even if the machine then freezes."""

    def __init__(self, file: TextIO, peer: str | None) -> None:
        self._file, self._redact = file, Redactor(peer)
        self._began = time.monotonic()
        self._checks: defaultdict[Verdict, list[tuple[str, str]]] = defaultdict(list)

    def write(self, text: str) -> None:
        for stream in (self._file, sys.stdout):
            print(text, file=stream, flush=True)

    def add(self, part: str, check: str, verdict: Verdict, detail: str) -> None:
        self._checks[verdict].append((part, check))
        first, _, rest = self._redact(detail).strip("\n").partition("\n")
        line = f"{time.monotonic() - self._began:4.0f} s  {verdict:8} {part}: {check}: {first}"
        self.write(f"{line}\n{textwrap.indent(rest, ' ' * 12)}" if rest else line)

    def conclude(self) -> int:
        """Returns the exit status."""
        counts = ", ".join(f"{len(self._checks[verdict])} {verdict.lower()}" for verdict in Verdict)
        self.write(f"\n{counts}, in {time.monotonic() - self._began:.0f} s.")
        for part, check in self._checks[Verdict.FAILED]:
            self.write(f"FAILED  {part}: {check}")
        if self._checks[Verdict.NOT_RUN]:
            parts = dict.fromkeys(part for part, _ in self._checks[Verdict.NOT_RUN])
            self.write(f"Incomplete: {', '.join(parts)}.")
        if self._checks[Verdict.FAILED]:
            self.write("Something is wrong.")
            return SOMETHING_WRONG
        if self._checks[Verdict.NOT_RUN]:
            self.write("All that ran is right.")
            return INCOMPLETE
        self.write("All is right.")
        return ALL_RIGHT
