"""Reads an upload's form as it arrives. Starlette's own reader would first spool all of it to a temporary folder."""

from collections.abc import Callable
from functools import partial

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from batching.api.common.unknown_fields import log_ignored
from batching.errors import InvalidRequest
from batching.finetune.disk import run_to_end
from batching.finetune.files import Draft, Files
from batching.finetune.records import StoredFile

_MOST_FIELD_BYTES = 4096
_MOST_PARTS = 32

UPLOAD_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"type": "string"}},
}


async def store_upload(request: Request, files: Files, draft: Draft) -> StoredFile:
    form, received_bytes = _Form(request.headers.get("content-type", ""), draft.write), 0
    files.reserve(draft, int(request.headers.get("content-length", 0)))
    try:
        async for chunk in request.stream():
            received_bytes += len(chunk)
            files.reserve(draft, received_bytes)
            await run_to_end(partial(form.feed, chunk))
    except ClientDisconnect:
        raise InvalidRequest("The client left before the upload was whole.") from None
    form.check_whole()
    return await files.add(draft, form.filename or "file", form.purpose)


class _Form:
    """It hands the content of the part `file` to `write`, and keeps the other fields."""

    def __init__(self, content_type: str, write: Callable[[bytes], None]) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequest("file: Send it as multipart/form-data, with a `purpose`.", "file")
        self.filename: str | None = None
        self.purpose = ""
        self._write, self._content = write, bytearray()
        self._header, self._name, self._value = b"", "", b""
        self._parts, self._is_whole = 0, False
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": self._begin_part,
                    "on_header_field": self._take_header_name,
                    "on_header_value": self._take_value,
                    "on_header_end": self._end_header,
                    "on_part_data": self._take_data,
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            )
        except FormParserError as error:
            raise _malformed(error) from None

    def feed(self, chunk: bytes) -> None:
        """It blocks."""
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise _malformed(error) from None
        if self._content:
            self._write(bytes(self._content))
            self._content.clear()

    def check_whole(self) -> None:
        if not self._is_whole:
            raise _malformed("It ends before its last boundary.")
        if self.filename is None:
            raise InvalidRequest("file: Field required", "file")
        if not self.purpose:
            raise InvalidRequest("purpose: Field required", "purpose")

    def _begin_part(self) -> None:
        self._name, self._parts = "", self._parts + 1
        if self._parts > _MOST_PARTS:
            raise _malformed(f"It has more than {_MOST_PARTS} fields.")

    def _take_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header = _bounded(self._header + data[start:end])

    def _take_value(self, data: bytes, start: int, end: int) -> None:
        self._value = _bounded(self._value + data[start:end])

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            options = parse_options_header(self._value)[1]
            self._name = options.get(b"name", b"").decode(errors="replace")
            if self._name == "file":
                self._begin_file(options.get(b"filename"))
        self._header = self._value = b""

    def _begin_file(self, filename: bytes | None) -> None:
        if filename is None:
            raise InvalidRequest("file: It must be a file, with a name. curl takes one as -F file=@PATH.", "file")
        if self.filename is not None:
            raise InvalidRequest("file: An upload holds one file.", "file")
        self.filename = filename.decode(errors="replace")

    def _take_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._content += data[start:end]
        else:
            self._take_value(data, start, end)

    def _end_part(self) -> None:
        if self._name == "purpose":
            self.purpose = self._value.decode(errors="replace")
        elif self._name.startswith("expires_after"):
            raise InvalidRequest("expires_after: Files do not expire here. Delete them instead.", "expires_after")
        elif self._name != "file":
            log_ignored("field", self._name)
        self._value = b""

    def _end(self) -> None:
        self._is_whole = True


def _bounded(text: bytes) -> bytes:
    if len(text) > _MOST_FIELD_BYTES:
        raise _malformed(f"A header, or a field other than `file`, has more than {_MOST_FIELD_BYTES} bytes.")
    return text


def _malformed(cause: object) -> InvalidRequest:
    return InvalidRequest(f"The body is not a valid form: {cause}")
