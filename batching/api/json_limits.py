"""Holds a JSON body to --max-json-depth, --max-json-values and --max-json-strings before it is parsed.

No parser stops at a count of values: 60 MB of `[],` would hold up every stream for seconds, and take over a gigabyte.
So `json` decodes the body and reads its strings, and the commas and brackets between those are counted.
"""

import asyncio
import json
from collections.abc import Iterator
from itertools import accumulate
from json.decoder import scanstring  # type: ignore[attr-defined]

from batching.settings import Limits

SLICE_CHARACTERS = 1 << 16  # of a larger body, the event loop gets a turn between slices
_BYTES_PER_VALUE = 48
_BYTES_PER_STRING = 160
_DEPTH_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(set(range(256)) - _DEPTH_CHANGES.keys())


async def check_json_limits(body: bytes, limits: Limits) -> int:
    """Returns the bytes that the parsed values will take, besides the characters of the strings.

    What is not JSON is left for the route's parser to report, which reads no further than is counted here.
    """
    is_large = len(body) > SLICE_CHARACTERS
    if is_large:
        await asyncio.sleep(0)
    try:
        slices = json.loads(body, cls=_StringBlanker)
    except UnicodeDecodeError:
        return 0
    depth = commas = strings = 0
    for outline in slices:
        if is_large:
            await asyncio.sleep(0)
        brackets = outline.translate(None, _NOT_BRACKETS)
        depths = list(accumulate(map(_DEPTH_CHANGES.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        commas += outline.count(b",")
        strings += outline.count(b'"') + brackets.count(b"[") + brackets.count(b"{")
        limits.check("max_json_depth", max(depths), "levels of nesting")
        limits.check("max_json_values", commas + 1, "values")
        limits.check("max_json_strings", strings, "strings, objects and lists")
    return _BYTES_PER_VALUE * commas + _BYTES_PER_STRING * strings


class _StringBlanker(json.JSONDecoder):
    """A _StringBlanker builds no values: it yields the text in slices, with a single `"` in place of each string.

    It is a decoder so that `json.loads` hands it the very text that the route's parser will get from the same bytes.
    """

    def decode(self, text: str) -> Iterator[bytes]:  # type: ignore[override]
        position = 0
        while position < len(text):
            slice_end = position + SLICE_CHARACTERS
            between_strings = []
            while True:
                quote = text.find('"', position, slice_end)
                if quote < 0:
                    break
                between_strings.append(text[position:quote])
                try:
                    _, position = scanstring(text, quote + 1)
                except json.JSONDecodeError:  # the route's parser stops here too
                    position = len(text)
            between_strings.append(text[position:slice_end])
            position = max(position, slice_end)
            yield '"'.join(between_strings).encode("ascii", "ignore")
