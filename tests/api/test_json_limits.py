"""The limits on a body's JSON, checked without building its values."""

import asyncio
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batching.api import json_limits
from batching.api.json_limits import check_json_limits
from batching.errors import InvalidRequest
from batching.settings import Limits

TEXTS = st.text('"\\[]{},:é')
VALUES = st.recursive(
    TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
)


def check(body, **limits):
    return asyncio.run(check_json_limits(body, Limits(**limits)))


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0)


@settings(max_examples=40)
@given(VALUES, st.integers(1, 9))
def test_the_depth_is_the_parsers_however_the_body_is_sliced(value, slice_characters):
    body = json.dumps([[value]]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "SLICE_CHARACTERS", slice_characters)
        check(body, max_json_depth=depth_of(value) + 2)
        with pytest.raises(InvalidRequest, match="nesting"):
            check(body, max_json_depth=depth_of(value) + 1)


@pytest.mark.parametrize(
    ("repeated", "flag"),
    [(b"1,", "values"), (b"[],", "strings"), (b'"",', "strings"), (b"[", "depth"), (b'{"a":', "depth")],
)
def test_a_body_of_many_tiny_values_is_refused_without_being_built(repeated, flag):
    body = b"[" + repeated * 2_000_000
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match=f"--max-json-{flag}"):
            check(body, max_json_strings=20_000)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * len(body)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_counting_goes_on_after_a_lone_surrogate(encoding, ensure_ascii):
    body = json.dumps(["\ud83d,[", 1, 2], ensure_ascii=ensure_ascii).encode(encoding, "surrogatepass")
    check(body, max_json_values=3, max_json_depth=1)
    with pytest.raises(InvalidRequest, match="--max-json-values"):
        check(body, max_json_values=2)


@pytest.mark.parametrize("body", [b"", b"\xff{}", b'{"a": "no end', b'["\\x"]', "[é]".encode()])
def test_what_is_not_json_is_left_to_the_parser(body):
    check(body)


def test_what_comes_before_a_broken_string_counts():
    with pytest.raises(InvalidRequest, match="--max-json-depth"):
        check(b"[" * 100 + b'"no end')
