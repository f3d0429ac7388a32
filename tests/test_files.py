"""Stamps, cached listings, atomic writes and warnings that are given once."""

import logging
import os
import stat
import time
from pathlib import Path

import pytest

from batching.atomic import atomic_write
from batching.files import list_folder
from batching.logs import WarnOnce


def test_a_settled_folder_is_listed_again_only_after_a_change(tmp_path, monkeypatch):
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda folder, pattern: listings.append(folder) or glob(folder, pattern))
    (tmp_path / "a").touch()
    os.utime(tmp_path, (1, 1))
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    assert list_folder(tmp_path) == list_folder(tmp_path) == (tmp_path / "a",)
    assert len(listings) == 1
    (tmp_path / "b").touch()
    assert list_folder(tmp_path) == (tmp_path / "a", tmp_path / "b")
    assert list_folder(tmp_path / "missing") == ()


def test_a_fresh_folder_is_listed_although_its_date_stands_still(tmp_path, monkeypatch):
    now = time.time_ns()
    monkeypatch.setattr("batching.files.stamp_of", lambda path: (1, now, now, 0))
    monkeypatch.setattr(time, "time", lambda: now / 1e9)
    assert list_folder(tmp_path) == ()
    (tmp_path / "a").touch()
    assert list_folder(tmp_path) == (tmp_path / "a",)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as temporary:
        temporary.write_text("ne")
        raise OSError("the disk is full")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_new_file_is_private_and_a_replaced_one_keeps_its_permissions(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path) as temporary:
        temporary.write_text("first")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o640)
    with atomic_write(path) as temporary:
        temporary.write_text("second")
        assert path.read_text() == "first"
    assert path.read_text() == "second"
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_warning_is_given_once_for_each_topic_until_a_reset(caplog):
    warn = WarnOnce(logging.getLogger("test"))
    for message, topic in [("100%", None), ("100%", None), ("a", "t"), ("b", "t")]:
        warn(message, topic)
    warn.reset()
    warn("c", "t")
    assert caplog.messages == ["100%", "a", "c"]


def test_invented_topics_cannot_fill_the_log(caplog):
    warn = WarnOnce(logging.getLogger("test"))
    for number in range(5000):
        warn(f"unknown field {number}")
    assert len(caplog.messages) == 1024
