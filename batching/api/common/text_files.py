"""Reads the text of a file that a message holds."""

import binascii
import re
from email.message import Message

_TEXT_SUBTYPES = {"json", "jsonl", "x-ndjson", "xml", "yaml", "x-yaml", "toml", "javascript", "sql", "x-sh"}
# Python has many more codecs, of which some are no character sets, and take quadratic time.
_CHARSETS = {"utf-8", "utf8", "us-ascii", "utf-16", "utf-16le", "utf-16be", "iso-8859-1", "windows-1252"}
_MAX_HEADER_CHARACTERS = 256
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")


def read_text_file(data_url: str) -> str | None:
    """None if it is no data URL, or holds anything but text."""
    header, comma, data = data_url.partition(",")
    if not header.startswith("data:") or not comma or len(header) > _MAX_HEADER_CHARACTERS:
        return None
    content_type = Message()
    content_type["content-type"] = header.removeprefix("data:")
    subtype = content_type.get_content_subtype().rpartition("+")[2]
    is_text = content_type.get_content_maintype() == "text" or subtype in _TEXT_SUBTYPES
    charset = content_type.get_content_charset("utf-8")
    if not is_text or charset not in _CHARSETS:
        return None
    try:
        file = _decode_base64(data) if header.lower().endswith(";base64") else _decode_escapes(data)
        return file.decode(charset).removeprefix("\N{BYTE ORDER MARK}")
    except ValueError:
        return None


def _decode_base64(data: str) -> bytes:
    return binascii.a2b_base64(data.replace("\r", "").replace("\n", ""), strict_mode=True)


def _decode_escapes(data: str) -> bytes:
    """As quoted-printable, whose decoder is in C: urllib's would hold the event loop for seconds on a large body."""
    if _BAD_ESCAPE.search(data):
        raise ValueError("A % must begin an escape")
    return binascii.a2b_qp(data.replace("=", "=3D").replace("%", "=").encode())
