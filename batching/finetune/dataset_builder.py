"""Validates and tokenizes a file of conversations a little at a time, so that it can be stopped or share its thread."""

import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from batching.errors import ContextOverflow, InvalidRequest
from batching.finetune.data import bad_record, read_chats
from batching.finetune.dataset import Dataset
from batching.finetune.examples import append_example, reply_examples
from batching.settings import explain
from batching.text.reply_generator import ReplyGenerator
from batching.types.conversation import Conversation
from batching.types.model import ModelInfo
from batching.types.training import Example

ParseChat = Callable[[dict[str, Any]], Conversation]  # takes the body of a chat request

SLICE_S = 0.05
_MAX_SKIPPED_SHARE = 0.1  # of a file's examples
_LISTED_LINES = 10


class DatasetBuilder:
    """A DatasetBuilder fills a dataset from a file, and counts the records that it skips as too long."""

    def __init__(
        self,
        source: Path,
        dataset: Dataset,
        model: ModelInfo,
        max_seq_len: int,
        replies: ReplyGenerator,
        parse_chat: ParseChat,
    ) -> None:
        self.skipped = 0
        self._skipped_lines: list[int] = []  # the first few
        self._dataset = dataset
        self._model = model
        self._replies = replies
        self._parse_chat = parse_chat
        self._max_tokens = min(max_seq_len, model.context_tokens)
        self._limit_name = "max_seq_len" if max_seq_len < model.context_tokens else "the model's context"
        self._work = self._tokenize_file(source)

    def advance(self) -> bool:
        """Blocks for about one time slice, and returns whether the file is done."""
        deadline = time.monotonic() + SLICE_S
        is_done = True
        for _ in self._work:
            if time.monotonic() >= deadline:
                is_done = False
                break
        self._dataset.flush()
        return is_done

    def close(self) -> None:
        self._work.close()

    def check_enough_examples(self) -> None:
        total = len(self._dataset) + self.skipped
        if not total:
            raise InvalidRequest("It holds no examples.")
        if self.skipped > _MAX_SKIPPED_SHARE * total:
            raise InvalidRequest(
                f"{self.skipped} of {total} examples are too long: {self.describe_skipped()} "
                f"At most {_MAX_SKIPPED_SHARE:.0%} may be left out. Shorten or remove them, or raise the limit."
            )

    def describe_skipped(self) -> str:
        lines = ", ".join(map(str, self._skipped_lines))
        if self.skipped > _LISTED_LINES:
            lines += ", …"
        return f"they have over {self._max_tokens} tokens ({self._limit_name}). Their lines: {lines}."

    def _tokenize_file(self, source: Path) -> Generator[None, None, None]:
        """It yields after each reply, as one long conversation can take seconds."""
        with source.open("rb") as file:
            for line, body in read_chats(file, self._replies.limits.max_counted_size):
                record = None
                try:
                    if body:
                        record = yield from self._tokenize_record(body)
                except ContextOverflow:
                    pass
                except ValidationError as error:
                    raise bad_record(line, explain(error.errors()[0])) from None
                except InvalidRequest as error:
                    raise bad_record(line, error) from None
                if record:
                    self._dataset.add(record)
                else:
                    self._skip(line)
                yield

    def _tokenize_record(self, body: dict[str, Any]) -> Generator[None, None, list[Example] | None]:
        """Returns None for a record that is too long."""
        record: list[Example] = []
        weights = [message.get("weight") for message in body["messages"]]
        for example in reply_examples(self._parse_chat(body), weights, self._model, self._replies):
            if len(example.tokens) > self._max_tokens:
                return None
            append_example(record, example)
            yield
        return record

    def _skip(self, line: int) -> None:
        self.skipped += 1
        if len(self._skipped_lines) < _LISTED_LINES:
            self._skipped_lines.append(line)
