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

# Exit statuses. argparse exits with 2.
ALL_RIGHT = 0
SOMETHING_WRONG = 1
INCOMPLETE = 3


class Redactor:
    """A Redactor replaces the private folders and names that tracebacks and errors give away."""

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
            for text in (peer, address.hostname, address.password):
                if text:
                    private[text] = "<peer>"
        self._labels = private
        longest_first = sorted(filter(None, private), key=len, reverse=True)
        alternatives = "|".join(map(re.escape, longest_first))
        letter_or_digit = r"[^\W_]"
        self._pattern = re.compile(f"(?<!{letter_or_digit})(?:{alternatives})(?!{letter_or_digit})")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._labels[found[0]], text)


class Document:
    """A Document is the report's text. It flushes each result, so the file is of use even if the machine freezes."""

    def __init__(self, file: TextIO, peer: str | None) -> None:
        self._file = file
        self._redact = Redactor(peer)
        self._began = time.monotonic()
        self._checks: defaultdict[Verdict, list[tuple[str, str]]] = defaultdict(list)  # part and check

    def write(self, text: str) -> None:
        for stream in (self._file, sys.stdout):
            print(text, file=stream, flush=True)

    def add(self, part: str, check: str, verdict: Verdict, detail: str) -> None:
        self._checks[verdict].append((part, check))
        first, _, rest = self._redact(detail).strip("\n").partition("\n")
        line = f"{time.monotonic() - self._began:4.0f} s  {verdict:8} {part}: {check}: {first}"
        self.write(f"{line}\n{textwrap.indent(rest, ' ' * 12)}" if rest else line)

    def conclude(self) -> int:
        """Writes the summary, and returns the exit status."""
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
