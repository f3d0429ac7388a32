"""Which prompts are said to part from an earlier one."""

import random

import pytest

from batching.checkpoint.source import open_source
from batching.text import prompt_divergence
from batching.text.prompt import Prompt
from batching.text.prompt_divergence import PromptScope, RecentPrompts
from batching.text.tokenizer import Tokenizer
from batching.types.request import Image
from tests.support.files import TINY

TOKENIZER = Tokenizer(open_source(TINY))
SCOPE = PromptScope("model", b"")
WORDS = "read the file and then run each test before you edit any code or say that it works".split()  # noqa: SIM905


def prose(seed, count=150):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def chat(system, *turns):
    head = TOKENIZER.encode(f"<|im_start|>system\n{system}<|im_end|>\n")
    rest = "".join(f"<|im_start|>turn\n{turn}<|im_end|>\n" for turn in turns)
    return Prompt(head + TOKENIZER.encode(rest), shared_tokens=len(head))


def last_divergence(*prompts):
    recent = RecentPrompts()
    return [recent.add(SCOPE, number, prompt, TOKENIZER) for number, prompt in enumerate(prompts, 1)][-1]


RULES, A, B, C, D = (prose(seed) for seed in range(5))


def test_a_timestamp_is_found_and_quoted_in_whole_words():
    earlier, current = (chat(f"It is 10:41:{second} now. {RULES}", "Hi") for second in ("07", "52"))
    found = last_divergence(earlier, current)
    assert (found.position, found.earlier_request) == (len(TOKENIZER.encode("<|im_start|>system\nIt is 10:41:")), 1)
    assert found.words.before == "<|im_start|>system\nIt is "
    assert found.words.earlier == f"10:41:07 now. {RULES}"[:40]
    assert found.words.current == f"10:41:52 now. {RULES}"[:40]
    assert "10:41" not in repr(found)


def test_prompts_may_part_within_a_character():
    found = last_divergence(chat(f"Mood: 😀 {RULES}"), chat(f"Mood: 😁 {RULES}"))
    assert (found.words.earlier[0], found.words.current[0]) == ("😀", "😁")


REPORTED = {
    "a timestamp, in the next turn": [chat(f"At 1. {RULES}", A), chat(f"At 2. {RULES}", A, B, C)],
    "a timestamp, in another long conversation": [chat(f"At 1. {RULES}", A, B * 9), chat(f"At 2. {RULES}", C, D * 9)],
    "a timestamp after the system prompt": [chat(f"{RULES} At 1.", A, B), chat(f"{RULES} At 2.", A, B, C)],
    "a timestamp, among others": [chat(f"At 1. {RULES}", A), *map(chat, (B, C, D)), chat(f"At 2. {RULES}", A)],
    "a dropped turn": [chat(RULES, A, B, C), chat(RULES, B, C, D)],
    "an edited turn": [chat(RULES, A), chat(RULES, A, B, C, D), chat(RULES, A, "(cleared)", C, D, "Go on.")],
    "an inserted turn": [chat(RULES, A), chat(RULES, B * 9, A)],
}
UNREPORTED = {
    "the same prompt": [chat(RULES, A), chat(RULES, A)],
    "the next turn": [chat(RULES, A), chat(RULES, A, B, A)],
    "a step back": [chat(RULES, A, B, C), chat(RULES, A)],
    "unrelated prompts": [chat(RULES, A), chat(B, C)],
    "a new conversation": [chat(RULES, A, B), chat(RULES, C, D)],
    "another last question": [chat(RULES, A, "Why?"), chat(RULES, A, "How so?")],
    "a change near the end": [chat(RULES, A, "At 1.", "Why?"), chat(RULES, A, "At 2.", "Why?")],
    "one of two variants goes on": [chat(f"A. {RULES}", A), chat(f"B. {RULES}", A), chat(f"A. {RULES}", A, B)],
}


@pytest.mark.parametrize("case", REPORTED)
def test_a_miss_that_loses_repeated_text_is_reported(case):
    prompts = REPORTED[case]
    found = last_divergence(*prompts)
    earlier, current = prompts[found.earlier_request - 1].tokens, prompts[-1].tokens
    assert earlier[: found.position] == current[: found.position]
    assert earlier[found.position] != current[found.position]


@pytest.mark.parametrize("case", UNREPORTED)
def test_nothing_else_is(case):
    assert last_divergence(*UNREPORTED[case]) is None


def showing(before, digest, after):
    head = TOKENIZER.encode(before)
    image = Image((range(len(head), len(head) + 256),), digest, {})
    return Prompt((*head, *[5] * 256, *TOKENIZER.encode(after)), images=(image,))


def test_images_count_by_their_content():
    assert last_divergence(showing("What?", b"cat.", "Say."), showing("Who?", b"dog.", "Say.")) is None
    found = last_divergence(showing("See ", b"cat.", RULES), showing("See ", b"dog.", RULES))
    assert (found.words.before, found.words.current) == ("See ", "[image]")


@pytest.mark.parametrize(("limit", "value"), [("MAX_TOKENS", 1500), ("MAX_SCOPES", 2), ("MAX_PROMPTS_PER_SCOPE", 2)])
def test_only_the_latest_prompts_are_kept(limit, value, monkeypatch):
    monkeypatch.setattr(prompt_divergence, limit, value)
    recent, texts = RecentPrompts(), [prose(seed) for seed in range(9)]

    def add(number, prefix):
        scope = PromptScope(str(number) if limit == "MAX_SCOPES" else "", b"")
        return recent.add(scope, number, chat(prefix + texts[number]), TOKENIZER)

    assert not any(add(number, "At 1. ") for number in range(9))
    assert add(8, "At 2. ") and not add(0, "At 2. ")
