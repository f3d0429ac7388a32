"""Checks and tokenizes a file of conversations a little at a time, so that it can be stopped or wait its turn."""

import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from batching.errors import ContextOverflow, InvalidRequest
from batching.finetune.data import bad_record, read_chats
from batching.finetune.dataset import Dataset
from batching.finetune.examples import join, reply_examples
from batching.settings import explain
from batching.text.replies import Replies
from batching.types.conversation import Conversation
from batching.types.model import ModelInfo
from batching.types.training import Example

Parse = Callable[[dict[str, Any]], Conversation]  # takes the body of a chat request

SLICE_S = 0.05
_MOST_LEFT_OUT = 0.1  # of a file's examples
_LISTED_LINES = 10


class Reader:
    """It fills a dataset from a file, and counts the examples that are too long."""

    def __init__(
        self, source: Path, dataset: Dataset, model: ModelInfo, max_seq_len: int, replies: Replies, parse: Parse
    ) -> None:
        self._dataset, self._model, self._replies, self._parse = dataset, model, replies, parse
        self._most_tokens = min(max_seq_len, model.context_tokens)
        self._limit_name = "max_seq_len" if max_seq_len < model.context_tokens else "the model's context"
        self._steps = self._read(source)
        self.left_out = 0
        self._left_out_lines: list[int] = []

    def advance(self) -> bool:
        """Blocks for about one slice, and returns whether the file is done."""
        deadline = time.monotonic() + SLICE_S
        is_done = not any(time.monotonic() >= deadline for _ in self._steps)
        self._dataset.flush()
        return is_done

    def close(self) -> None:
        self._steps.close()

    def check_losses(self) -> None:
        total = len(self._dataset) + self.left_out
        if not total:
            raise InvalidRequest("It holds no examples.")
        if self.left_out > _MOST_LEFT_OUT * total:
            raise InvalidRequest(
                f"{self.left_out} of {total} examples are too long: {self.losses()} At most {_MOST_LEFT_OUT:.0%} may "
                "be left out. Shorten or remove them, or raise the limit."
            )

    def losses(self) -> str:
        listed = ", ".join(map(str, self._left_out_lines)) + (", …" if self.left_out > _LISTED_LINES else "")
        return f"they have over {self._most_tokens} tokens ({self._limit_name}). Their lines: {listed}."

    def _read(self, source: Path) -> Generator[None, None, None]:
        """It pauses after each reply, as one long conversation can take seconds."""
        with source.open("rb") as file:
            for line, body in read_chats(file, self._replies.limits.max_counted_size):
                try:
                    record = (yield from self._record(body)) if body else None
                except ContextOverflow:
                    record = None
                except ValidationError as error:
                    raise bad_record(line, explain(error.errors()[0])) from None
                except InvalidRequest as error:
                    raise bad_record(line, error) from None
                if record:
                    self._dataset.add(record)
                else:
                    self.left_out += 1
                    self._left_out_lines = [*self._left_out_lines, line][:_LISTED_LINES]
                yield

    def _record(self, body: dict[str, Any]) -> Generator[None, None, list[Example] | None]:
        """Returns None for one that is too long."""
        record: list[Example] = []
        weights = [message.get("weight") for message in body["messages"]]
        for example in reply_examples(self._parse(body), weights, self._model, self._replies):
            if len(example.tokens) > self._most_tokens:
                return None
            join(record, example)
            yield
        return record
