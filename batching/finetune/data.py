"""Reads a file of conversations: OpenAI's or ShareGPT's, as JSON Lines or as a JSON array."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from batching.errors import InvalidRequest

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their BOMs
_REST_OF_LINE = re.compile(".*")
_CHUNK_BYTES = 1 << 20
_LONGEST_LITERAL = 16  # json reports a literal or an escape that is cut short at its start
_TOO_LARGE = object()

# Fields of other trainers' data that would change what is learnt, each with what to do instead.
_MEDIA = dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "Only text is trained.")
_RECORD_REFUSALS = {
    **_MEDIA,
    **dict.fromkeys(("chosen", "rejected", "kto_tag"), "Only supervised training is supported."),
    **dict.fromkeys(("weight", "loss_mask"), "Give each assistant's message a `weight` of 0 or 1."),
    "functions": "This older form is not supported. Use `tools`.",
}
_MESSAGE_REFUSALS = {
    **_MEDIA,
    **dict.fromkeys(("train", "training", "train_detail", "loss", "loss_mask", "mask"), "Use a `weight` of 0 or 1."),
    "function_call": "This older form is not supported. Use `tool_calls`.",
}


def bad_record(line: int, cause: object) -> InvalidRequest:
    return InvalidRequest(f"Line {line}: {cause}")


def read_chats(file: BinaryIO, most_characters: int) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """The line on which each record starts, and the record as the body of a chat request. None is one too large."""
    for line, record in _records(_Window(file, most_characters)):
        try:
            yield line, None if record is _TOO_LARGE else _chat(record)
        except InvalidRequest as error:
            raise bad_record(line, error) from None


def _chat(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InvalidRequest("A record must be a JSON object.")
    turns = record.get("messages") or record.get("conversations")
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise InvalidRequest("A record needs `messages` or `conversations`, as a list of objects.")
    _refuse(record, _RECORD_REFUSALS, "")
    messages = [_message(turn) for turn in turns]
    for place, message in enumerate(messages):
        _refuse(message, _MESSAGE_REFUSALS, f"messages.{place}.")
        # A chat would take it as empty, and the job learn from that.
        if message.get("content") is None and message["role"] != "assistant":
            raise InvalidRequest(f"messages.{place}: The message has no `content` or `value`.")
    if record.get("system"):
        prompts = [message["content"] for message in messages if message["role"] == "system"]
        if not prompts:
            messages.insert(0, {"role": "system", "content": record["system"]})
        elif record["system"] not in prompts:
            raise InvalidRequest("system: The messages have another system prompt. Keep one of the two.")
    shaping = {name: record[name] for name in ("tools", "chat_template_kwargs", "reasoning_effort") if record.get(name)}
    if record.get("tool_choice") == "none":  # the only choice that changes the prompt
        shaping.pop("tools", None)
    return {"messages": messages, **shaping}


def _refuse(fields: dict[str, Any], refusals: dict[str, str], where: str) -> None:
    for name, value in fields.items():
        if name in refusals and value not in (None, "", []):
            raise InvalidRequest(f"{where}{name}: {refusals[name]}")


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    message = {{"from": "role", "value": "content"}.get(name, name): value for name, value in turn.items()}
    role = str(message.get("role")).strip().lower()
    return message | {"role": _ROLES.get(role, role)}


class _Window:
    """It holds enough of a file's text for the next record, and knows the line on which that starts."""

    def __init__(self, file: BinaryIO, most_characters: int) -> None:
        self.most_characters = most_characters
        self.text, self.place, self.line = "", 0, 1
        self.is_whole = False  # the text reaches the file's end
        self.cut_columns = 0  # of the text's first line, which the window has left behind
        self._file = file
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(file.read(4)))()
        file.seek(0)

    def move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.place, place)
        self.place = place
        while not self.is_whole and len(self.text) - self.place <= self.most_characters:
            self._read()

    def skip(self, run: re.Pattern[str]) -> str:
        """Returns the character that follows the run, or nothing at the file's end."""
        while True:
            found = run.match(self.text, self.place)
            assert found
            self.move_to(found.end())
            if not found[0]:
                return self.text[self.place : self.place + 1]

    def _read(self) -> None:
        chunk = self._file.read(_CHUNK_BYTES)
        line_start = self.text.rfind("\n", 0, self.place) + 1
        self.cut_columns = self.place - line_start + (0 if line_start else self.cut_columns)
        self.text, self.place, self.is_whole = self.text[self.place :], 0, not chunk
        try:
            self.text += self._decoder.decode(chunk, self.is_whole)
        except UnicodeDecodeError as error:
            line = self.line + self.text.count("\n") + error.object.count(b"\n", 0, error.start)
            raise bad_record(line, "It is not UTF-8. Save the file as such.") from None


def _records(window: _Window) -> Iterator[tuple[int, Any]]:
    """json.load would hold the whole file, and cannot say where a record starts."""
    window.move_to(0)
    in_array = window.skip(_GAP) == "["
    if in_array:
        window.move_to(window.place + 1)
    while window.skip(_GAP) not in (("", "]") if in_array else ("",)):
        line = window.line
        yield line, _record(window, in_array)
    if in_array:
        if not window.skip(_GAP):
            raise bad_record(window.line, "The file ends before its array's `]`.")
        window.move_to(window.place + 1)
        if window.skip(_GAP):
            raise bad_record(window.line, "The record is not valid JSON: it follows the array's `]`.")


def _record(window: _Window, in_array: bool) -> Any:
    text, start, most = window.text, window.place, window.most_characters
    try:
        record, end = json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        is_cut = not window.is_whole and (
            error.pos > len(text) - _LONGEST_LITERAL or error.msg.startswith("Unterminated string")
        )
        if not is_cut:
            line = window.line + text.count("\n", start, error.pos)
            column = error.colno + (window.cut_columns if error.lineno == 1 else 0)
            where = f"line {line}, column {column}"
            raise bad_record(window.line, f"The record is not valid JSON, at {where}: {error.msg}.") from None
        if in_array or text.find("\n", start) >= 0:  # there is no telling where it ends
            raise bad_record(window.line, f"The record has over {most:,} characters (--max-counted-size).") from None
        window.skip(_REST_OF_LINE)
        return _TOO_LARGE
    except (RecursionError, ValueError):
        raise bad_record(window.line, "The record is nested too deeply, or has too long a number.") from None
    window.move_to(end)
    return _TOO_LARGE if end - start > most else record
