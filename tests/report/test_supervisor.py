"""The report goes on after a part that crashes or hangs, and keeps private data out of its file."""

import getpass
import re
import socket
from pathlib import Path

import psutil
import pytest

from batching.report import supervisor
from batching.report.parts import DEFAULT_MINUTES, MACHINE, STAGES, Part, Stage
from batching.report.supervisor import ReportOptions, write_report
from tests.support.files import ROOT
from tests.support.server import PATIENCE_S, wait_until


def part(name, budget_s=PATIENCE_S, check_s=PATIENCE_S, **more):
    return Part(name, f"tests.report.parts:{name}", budget_s, check_s, **more)


@pytest.fixture
def report(tmp_path):
    def run(*parts, ends_s=PATIENCE_S, concurrent=False, **options):
        file, machine = tmp_path / "report.txt", Stage(PATIENCE_S, (part("machine"),))
        status = write_report(ReportOptions(file, **options), [Stage(ends_s, parts, concurrent)], machine)
        text = file.read_text()
        lines = re.findall(r"^ *\d+ s  (ok|FAILED|not run) +(.+?: .+?): (.*)", text, re.MULTILINE)
        assert len({name for _, name, _ in lines}) == len(lines), "a check ran twice"
        return status, {name: (verdict, detail) for verdict, name, detail in lines}, text

    return run


@pytest.fixture
def hang_at_once(monkeypatch):
    """Only the check that hangs gets a short limit, so that a slow machine changes nothing."""
    receive = supervisor.Supervisor.receive

    def arrange(change):
        async def impatient(self, worker, part, check, deadline):
            if check == "hang":
                part, deadline = change(part, deadline)
            return await receive(self, worker, part, check, deadline)

        monkeypatch.setattr(supervisor.Supervisor, "receive", impatient)

    return arrange


def test_the_limits_add_up_to_less_than_eight_minutes():
    assert max(stage.ends_s for stage in (MACHINE, *STAGES)) < 60 * DEFAULT_MINUTES - 10 == 470


def test_a_part_is_divided_among_processes_of_its_own(report, monkeypatch):
    monkeypatch.setattr(supervisor, "most_concurrent_workers", lambda facts: 2)
    status, found, text = report(part("sound", processes=4), concurrent=True)
    assert status == 0 and text.endswith("All is right.\n")
    assert len({found[f"sound: check {number}"] for number in range(5)}) == 2


def test_a_crash_or_a_fault_hides_no_other_check(report):
    status, found, text = report(part("crashing"), part("poisoning"), part("absent"), part("sound"))
    failed = [name for name, (verdict, _) in found.items() if verdict != "ok"]
    assert status == 1 and failed == ["crashing: crash", "poisoning: fault", "absent: its start"]
    assert "Killed" in found["crashing: crash"][1] and "illegal memory access" in text
    for name in ("crashing", "poisoning"):
        assert found[f"{name}: after"] != found[f"{name}: before"], "it went on in the same process"
    assert "sound: check 4" in found
    server = int(re.search(r"its server is (\d+)", text)[1])

    def has_ended():
        try:
            return psutil.Process(server).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_a_hang_is_ended_and_hides_no_other_check(report, hang_at_once, monkeypatch):
    monkeypatch.setattr("batching.report.process.EXIT_GRACE_S", PATIENCE_S)
    hang_at_once(lambda _, deadline: (part("hanging", check_s=0.2), deadline))
    status, found, text = report(part("hanging"), part("sound"))
    assert status == 1 and found["hanging: hang"][0] == "FAILED" and "it hung" in found["hanging: hang"][1]
    assert "most recent call first" in text
    assert found["hanging: after"][0] == found["sound: check 4"][0] == "ok"


def test_what_time_did_not_allow_is_listed_and_is_no_success(report, hang_at_once):
    hang_at_once(lambda part, deadline: (part, 0))
    status, found, text = report(part("hanging"), part("sound", budget_s=0))
    assert status == 3 and "Incomplete: hanging, sound." in text
    assert found["hanging: hang"][0] == found["sound: checks not begun"][0] == "not run"
    assert report(part("sound"), ends_s=0)[0] == 3


def test_a_fallback_fails_a_check_as_a_wrong_result_does(report):
    status, found, text = report(part("wrong"), part("lacking"))
    assert status == 1 and [verdict for verdict, _ in found.values()] == ["ok", *["FAILED"] * 3, "not run"]
    assert "ZeroDivisionError" in text and "SLOW PATH: a kernel is replaced." in text


def test_results_are_in_the_file_before_the_next_part_starts(report, tmp_path):
    found = report(part("sound"), part("reading"), peer=str(tmp_path / "report.txt"))[1]
    assert found["reading: reads"] == ("ok", "it has 5 results of that part")


def test_the_file_holds_no_keys_names_or_private_paths(report, monkeypatch):
    for name in ("BATCHING_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "https_proxy"):
        monkeypatch.setenv(name, "hunter2")
    text = report(part("talkative"), peer="http://ann:swordfish@peer.invalid:8001")[2]
    assert "<home>/models" in text and "<batching>/tests/report/parts.py" in text and "<peer>" in text
    for private in ("hunter2", "swordfish", "peer.invalid", str(ROOT), f"{Path.home()}/"):
        assert private not in text
    assert f"'{getpass.getuser()}'" not in text and f"'{socket.gethostname()}'" not in text


def test_a_wheel_says_which_parts_need_a_clone(report, monkeypatch):
    monkeypatch.setattr(supervisor, "IS_CLONE", False)
    status, found, _ = report(part("wrong", needs_clone=True), part("sound"))
    assert status == 3 and "in a clone" in found["wrong: all checks"][1] and found["sound: check 0"][0] == "ok"
