"""Which of the package's files a chat enters, traced on every thread of the real server."""

import threading
from pathlib import Path

import pytest

import batching
from tests.support.files import TINY
from tests.support.server import serve, user
from tests.support.vision import picture, showing, vision_model

PACKAGE = Path(batching.__file__).parent
FOLLOW_UP = [*user("Hi"), {"role": "assistant", "content": "Hello"}, *user("More")]
# All that finds or opens a model's files.
FILE_ACCESS = ("checkpoint/", "registry/", "pathlib")


class CallTracer:
    """A CallTracer notes the calls between files, on the threads that start while it is installed."""

    def __init__(self):
        self.calls = None

    def on_event(self, frame, event, argument):
        calls = self.calls
        if calls is not None and event == "call" and frame.f_back:
            calls.add((frame.f_back.f_code.co_filename, frame.f_code.co_filename))

    def trace(self, action):
        """The pairs of a calling and a called file."""
        self.calls = calls = set()
        action()
        self.calls = None
        return {(short_name(caller), short_name(callee)) for caller, callee in calls.copy()}


def short_name(file):
    """Such as `text/tokenizer.py`, or only the name of a file outside the package."""
    path = Path(file)
    if path.is_relative_to(PACKAGE):
        return path.relative_to(PACKAGE).as_posix()
    return "pathlib" if "pathlib" in file else path.name


def entered(calls, folder):
    return {callee for _, callee in calls if callee.startswith(folder)}


@pytest.fixture
def tracer():
    tracer, previous = CallTracer(), threading.getprofile()
    threading.setprofile(tracer.on_event)
    yield tracer
    threading.setprofile(previous)


def trace_warm_text_only_chats(server, tracer):
    def chat():
        server.chat("Hi", max_tokens=3)
        list(server.chat(FOLLOW_UP, max_tokens=3, stream=True))

    chat()  # fills the caches
    calls = tracer.trace(chat)
    assert {"text/tokenizer.py", "text/detokenizer.py"} <= entered(calls, "text/")  # a worker thread, and the loop's
    return calls


def test_a_warm_text_only_chat_enters_no_vision_code_and_text_opens_no_file(tracer):
    with serve(TINY) as server:
        calls = trace_warm_text_only_chats(server, tracer)
    assert entered(calls, "vision/") == set()
    called_by_text = {callee for caller, callee in calls if caller.startswith("text/")}
    assert {callee for callee in called_by_text if callee.startswith(FILE_ACCESS)} == set()


def test_a_vision_model_s_prompt_passes_vision_code_only_if_it_has_an_image(tracer, tmp_path):
    vision_model(tmp_path)
    with serve(tmp_path) as server:
        text_calls = trace_warm_text_only_chats(server, tracer)
        image_calls = tracer.trace(lambda: server.chat([showing(picture(), "x")], max_tokens=1))
    # Such a model's runner does call into vision/ at each step, for M-RoPE's positions and to look for images.
    calls_from_text = {(caller, callee) for caller, callee in text_calls if caller.startswith("text/")}
    assert entered(calls_from_text, "vision/") == set()
    assert "vision/prompt.py" in entered(image_calls, "vision/")
