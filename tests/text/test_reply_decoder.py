"""Stop strings and logprobs concern a chat's content, and not its reasoning or its tool calls."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batching.api.openai.chat import ChatCompletionRequest
from batching.settings import ServerSettings
from batching.text.input_processor import process_inputs
from batching.text.reply_decoder import ReplyDecoder
from batching.types.request import Delta, Logprobs
from tests.support.chat import gathered
from tests.support.dialects import FUNCTION, REASONING, SUM, THINK, anthropic_client, ollama_client
from tests.support.files import TINY
from tests.support.server import serve, user

STOPS = ["three", " is"]
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
CALLED = [("get_weather", {"city": "Oslo"})]


@pytest.fixture(scope="module")
def server():
    with serve(TINY, temperature=0) as server:
        yield server


def decode(script, reply, size=1, **fields):
    """The reasoning, content and calls; each scored token's bytes and place in the reply; and the tokens used."""
    conversation = ChatCompletionRequest(messages="Hi", logprobs=True, **fields).translate()
    replies = script.replies
    [group] = process_inputs(conversation, script.model, replies.tokenizer_for, replies.chat_renderer, ServerSettings())
    tokens = (*(script.tokenizer.encode(reply) if isinstance(reply, str) else reply), 2)
    logprobs = tuple(Logprobs(-place, ()) for place in range(len(tokens)))
    decoder, parts, scored = ReplyDecoder(group), [], []
    for start in range(0, len(tokens), size):
        finish = "stop" if start + size >= len(tokens) else None
        delta = Delta(tokens[start : start + size], logprobs[start : start + size], 0, finish)
        new_parts, new_scored = decoder.feed(delta)
        parts += new_parts
        scored += [(each.chosen.piece, -each.chosen.logprob) for each in new_scored]
        if decoder.finish:
            break
    return gathered(parts), scored, decoder.token_count


def spelled(entries):
    return b"".join(bytes(entry.bytes) for entry in entries).decode()


@pytest.mark.parametrize("fields", [{"n": 1}, {"n": 2}, {"use_beam_search": True}, {"best_of": 2}], ids=str)
@pytest.mark.parametrize(("stop", "content"), [(STOPS, "The sum"), ([], SUM)])
def test_a_chat_s_stop_strings_and_logprobs_concern_its_content(server, fields, stop, content):
    answer = server.chat(THINK, stop=stop, logprobs=True, max_tokens=60, extra_body=fields)
    assert len(answer.choices) == fields.get("n", 1)
    for choice in answer.choices:
        assert (choice.message.reasoning_content, choice.message.content) == (REASONING, content)
        assert choice.finish_reason == "stop" and spelled(choice.logprobs.content) == content


def test_a_stream_s_logprobs_spell_each_choice(server):
    chunks = [chunk.choices[0] for chunk in server.chat(THINK, stop=STOPS, logprobs=True, n=2, stream=True)]
    for index in range(2):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert "".join(getattr(chunk.delta, "reasoning_content", "") for chunk in own) == REASONING
        assert "".join(chunk.delta.content or "" for chunk in own) == "The sum"
        assert spelled(entry for chunk in own for entry in chunk.logprobs.content) == "The sum"


def test_with_token_ids_each_has_its_logprob(server):
    choice = server.chat(THINK, logprobs=True, extra_body={"return_token_ids": True}).choices[0]
    assert len(choice.logprobs.content) == len(choice.token_ids) and REASONING in spelled(choice.logprobs.content)


@pytest.mark.parametrize("stream", [False, True])
def test_the_other_dialects_stop_only_in_the_answer(server, stream):
    asked = {"model": server.model, "messages": user(THINK)}
    with anthropic_client(server) as client:
        fields = asked | {"max_tokens": 60, "stop_sequences": STOPS}
        if stream:
            with client.messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**fields)
    assert (message.content[-1].text, message.stop_sequence) == ("The sum", " is")

    answer = ollama_client(server).chat(**asked, options={"stop": STOPS}, logprobs=True, stream=stream)
    lines = list(answer) if stream else [answer]
    assert "".join(line.message.thinking or "" for line in lines) == REASONING
    assert "".join(line.message.content for line in lines) == "The sum"
    assert "".join(entry.token for line in lines for entry in line.logprobs or ()) == "The sum"

    answer = server.openai.responses.create(model=server.model, input=THINK, stream=stream, extra_body={"stop": STOPS})
    assert (list(answer)[-1].response if stream else answer).output_text == "The sum"


def test_a_context_comes_before_the_prompt_and_the_reasoning_stays_apart(scripts):
    script = scripts("qwen3.5")
    conversation = replace(ChatCompletionRequest(messages="Hi").translate(), context=(70, 80))
    replies = script.replies
    [group] = process_inputs(conversation, script.model, replies.tokenizer_for, replies.chat_renderer, ServerSettings())
    assert group.requests[0].prompt == (70, 80, *script.prompt().tokens)
    parts, _ = ReplyDecoder(group).feed(Delta(script.tokenizer.encode("So.</think>Yes."), (), 0, "length"))
    assert gathered(parts) == ("So.", "Yes.", [])


def test_a_raw_completion_stops_anywhere(server):
    prompt = server.chat(THINK, max_tokens=1, extra_body={"return_token_ids": True}).prompt_token_ids
    assert server.complete(prompt, stop=STOPS, max_tokens=60).choices[0].text.endswith("Two and ")


@pytest.mark.parametrize(
    ("reply", "fields", "expected"),
    [
        (f"Look.\n{CALL}", {"stop": ["Oslo", "}"], "tools": TOOLS}, ("", "Look.", CALLED)),
        (f"Look at\n{CALL}", {"stop": ["at it"], "tools": TOOLS}, ("", "Look at", CALLED)),
        (f"Look at it.\n{CALL}", {"stop": ["at it"], "tools": TOOLS}, ("", "Look ", [])),
        ("<think>a\n\nb</think>\n\nc\n\nd", {"stop": ["\n\n"]}, ("a\n\nb", "c", [])),
        ("<think>a</think>bc", {"stop": ["ab", "think"]}, ("a", "bc", [])),
        ("<think>a</think>b", {"stop": ["</think>"]}, ("a", "", [])),
        ("<think>a<|im_start|>b</think>c", {"stop": ["<|im_start|>"]}, ("a", "", [])),
        ("x y x z", {"stop": ["x"], "min_tokens": 2}, ("", "x y ", [])),
    ],
)
def test_where_a_stop_string_counts(scripts, reply, fields, expected):
    found, scored, _ = decode(scripts("chatml"), reply, **fields)
    assert found == expected
    assert b"".join(piece for piece, _ in scored).decode() == expected[1]


def test_a_template_s_own_stop_string_ends_the_reasoning_too(scripts):
    script = scripts("alpaca")
    stop = script.prompt().stop_strings[0]
    assert decode(script, f"<think>So.{stop} More</think>No.", stop=["So"])[0] == ("So.", "", [])


def test_the_same_word_in_the_reasoning_lends_the_content_no_logprob(scripts):
    script = scripts("harmony")
    opening = "<|channel|>analysis<|message|>final<|end|><|start|>assistant<|channel|>final<|message|>"
    found, scored, _ = decode(script, f"{opening}final")
    first = len(script.tokenizer.encode(opening))
    assert found == ("final", "final", [])
    assert [place for _, place in scored] == list(range(first, first + len(script.tokenizer.encode("final"))))


PIECES = ["<think>", "</think>", "\n", " ", " three", "é", "👋", "<", "<tool_call>", CALL, "<|im_start|>", "a"]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(PIECES), max_size=10).map("".join),
    st.lists(st.sampled_from(["re", "\n", "é👋", " a", "<t", "\n<|im_start|>"]), max_size=2),
    st.sampled_from(["chatml", "qwen3.5"]),
    st.sampled_from([TOOLS, []]),
    st.integers(2, 40),
)
def test_logprobs_spell_the_content_however_the_tokens_come(scripts, reply, stop, template, tools, size):
    script = scripts(template)
    result = decode(script, reply, stop=stop, tools=tools)
    assert result == decode(script, reply, size, stop=stop, tools=tools)
    (_, content, _), scored, _ = result
    assert b"".join(piece for piece, _ in scored).decode() == content
    tokens = script.tokenizer.encode(reply)
    assert all(piece in script.tokenizer.piece(tokens[place]) for piece, place in scored)


@settings(max_examples=100)
@given(st.lists(st.integers(3, 400), max_size=12))
def test_stray_bytes_are_spelled_as_the_content_shows_them(scripts, tokens):
    (_, content, _), scored, _ = decode(scripts("chatml"), tokens)
    text = b"".join(piece for piece, _ in scored).decode(errors="replace")
    assert text.replace("\ufffd", "") == content.replace("\ufffd", "")


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_s_second_reply_has_its_reasoning_apart(server, stream):
    client = ollama_client(server)
    first = client.generate(server.model, THINK)
    answer = client.generate(server.model, THINK, context=first.context, stream=stream, options={"num_predict": 60})
    lines = list(answer) if stream else [answer]
    assert lines[-1].context[: len(first.context)] == first.context
    assert "".join(line.thinking or "" for line in lines) == first.thinking == REASONING
    assert "think>" not in "".join(line.response for line in lines)
