"""Stored responses: going on from one, reading and deleting it, whose it is, and the store's bound."""

import random

import openai
import pytest

from batching.api.openai_responses.store import ResponseStore, StoredResponse
from batching.types.caller import Caller, acting_as
from tests.support.dialects import COLD, FUNCTION, THINK, WEATHER
from tests.support.files import COUNT, TINY
from tests.support.server import serve, user
from tests.support.vision import data_url, picture, vision_model

TOOLS = [{"type": "function", **FUNCTION}]


@pytest.fixture(params=["whole", "streamed"])
def respond(request, tiny_server):
    def respond(input, **fields):
        stream = request.param == "streamed"
        answer = tiny_server.openai.responses.create(input=input, temperature=0, stream=stream, **fields)
        return list(answer)[-1].response if stream else answer

    return respond


def test_the_prompt_is_that_of_the_whole_conversation(respond, asked, tiny_server):
    first = respond(WEATHER, tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "cold"}
    second = respond([result], tools=TOOLS, previous_response_id=first.id)
    assert (second.output_text, second.previous_response_id, second.store) == (COLD, first.id, True)

    tiny_server.openai.responses.delete(first.id)  # the second holds all that it needs
    respond(COUNT, previous_response_id=second.id, max_output_tokens=1)
    respond([*user(WEATHER), *first.output, result, *second.output, *user(COUNT)], max_output_tokens=1)
    assert asked[2].messages == asked[3].messages and len(asked[2].messages) == 5


def test_instructions_do_not_carry_over_and_branches_do_not_meet(respond, asked):
    added = {"type": "additional_tools", "tools": TOOLS}
    first = respond([added, *user(COUNT)], instructions="Old.", max_output_tokens=2)
    respond("Left.", previous_response_id=first.id, max_output_tokens=1)
    respond("Right.", previous_response_id=first.id, instructions="New.", max_output_tokens=1)
    assert [message["content"] for message in asked[2].messages] == ["New.", COUNT, first.output_text, "Right."]
    assert asked[2].tools == asked[0].tools != ()


def test_an_item_reference_stands_for_its_item(respond, asked):
    first = respond(THINK)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for items in (references, first.output):
        respond([*user(THINK), *items, *user(COUNT)], max_output_tokens=1)
    assert asked[1].messages == asked[2].messages and "reasoning_content" in asked[1].messages[1]
    for items, words in (
        (references * 2, "same id"),
        ([references[0] | {"id": first.output[0].id + "0"}], "No stored"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            respond(items)


def test_a_response_can_be_read_until_it_is_deleted(respond, tiny_server):
    responses = tiny_server.openai.responses
    response = respond(COUNT, max_output_tokens=2)
    assert responses.retrieve(response.id) == response
    with pytest.raises(openai.BadRequestError, match="streamed again"):
        responses.retrieve(response.id, stream=True)
    responses.delete(response.id)
    for use in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            use(response.id)


def test_store_false_keeps_nothing(respond, tiny_server):
    response = respond(COUNT, store=False, max_output_tokens=1)
    assert response.store is False
    assert tiny_server.http.get(f"/v1/responses/{response.id}").status_code == 404
    with pytest.raises(openai.BadRequestError) as caught:
        respond(COUNT, previous_response_id=response.id)
    assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


def test_input_tokens_are_those_of_usage(respond, tiny_server):
    first = respond(COUNT, max_output_tokens=2)
    fields = {"input": WEATHER, "instructions": "Hi.", "tools": TOOLS, "previous_response_id": first.id}
    counted = tiny_server.openai.responses.input_tokens.count(**fields)
    usage = respond(**fields, max_output_tokens=1).usage
    assert counted.to_dict() == {"object": "response.input_tokens", "input_tokens": usage.input_tokens}


@pytest.mark.parametrize("other", ["bob", "root", "admin"])
def test_to_any_other_tenant_the_id_is_unknown(other, keyed_server):
    fields = {"model": "b", "max_output_tokens": 2}
    made = keyed_server.by["ann"].post("/v1/responses", json=fields | {"input": COUNT}).json()
    key = made["id"].removeprefix("resp_")

    def answers(client, key):
        reference = {"type": "item_reference", "id": f"msg_{key}00"}
        replies = [
            client.post(f"/v1/responses{route}", json=fields | body)
            for route in ("", "/input_tokens")
            for body in ({"input": "x", "previous_response_id": f"resp_{key}"}, {"input": [reference]})
        ]
        replies += [client.get(f"/v1/responses/resp_{key}"), client.delete(f"/v1/responses/resp_{key}")]
        return [(reply.status_code, reply.text.replace(key, "")) for reply in replies]

    assert answers(keyed_server.by[other], key) == answers(keyed_server.by[other], "f" * 32)
    assert [status for status, _ in answers(keyed_server.by["ann"], key)] == [200] * 6


@pytest.mark.slow
def test_an_image_carries_over(tmp_path):
    vision_model(tmp_path)
    with serve(tmp_path) as server:

        def respond(input, **fields):
            return server.post("responses", input=input, max_output_tokens=1, **fields).json()

        first = respond(user([{"type": "input_image", "image_url": data_url(picture().resize((32, 32)))}]))
        second = respond("x", previous_response_id=first["id"])
        assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]


def test_the_flag_bounds_the_store():
    with serve(TINY, max_response_store=0.25) as server:

        def respond(input, **fields):
            return server.post("responses", input=input, max_output_tokens=1, **fields).json()

        assert respond("x", metadata={"padding": "x" * 70_000})["store"] is False
        made = [respond("x", metadata={"padding": "x" * 60_000}) for _ in range(5)]
        assert [server.http.get(f"/v1/responses/{each['id']}").status_code for each in made] == [404, *[200] * 4]


def test_a_store_of_no_size_says_that_it_keeps_nothing():
    with serve(TINY, max_response_store=0) as server:
        events = list(server.openai.responses.create(input=COUNT, max_output_tokens=1, stream=True))
    assert events[0].response.store is events[-1].response.store is False


def test_a_stored_conversation_counts_as_request_memory_until_it_is_answered():
    with serve(TINY, max_request_memory=1) as server:

        def go_on_from(padding, times):
            fields = {"input": "x", "max_output_tokens": 1}
            first = server.post("responses", **fields, metadata={"padding": "x" * padding}).json()
            return [server.post("responses", **fields, previous_response_id=first["id"]) for _ in range(times)]

        assert all(answer.status_code == 200 for answer in go_on_from(50_000, times=5))
        assert "--max-request-memory" in go_on_from(100_000, times=1)[0].json()["error"]["message"]


def test_reading_a_response_keeps_it_from_eviction():
    response = StoredResponse("", "")
    store = ResponseStore(4 * response.size_bytes)
    for name in "abcd":
        store.put(name, response)
    store.get("a")
    store.put("e", response)
    assert [name for name in "abcde" if store.get(name)] == list("acde")


def test_a_flood_takes_no_more_than_an_equal_share_from_another_tenant():
    response = StoredResponse("", "")
    store = ResponseStore(10 * response.size_bytes)
    for tenant, count in (("ann", 10), ("bob", 100)):
        with acting_as(Caller(tenant)):
            assert all(store.put(str(number), response) for number in range(count))
    with acting_as(Caller("ann")):
        assert sum(store.get(str(number)) is not None for number in range(10)) == 5


def test_the_bound_holds_and_no_tenant_loses_its_latest_to_another():
    rng = random.Random(0)
    store = ResponseStore(40_000)
    made, latest = [], {}

    def get(tenant, name):
        with acting_as(Caller(tenant)):
            return store.get(name)

    for number in range(300):
        tenant, name = rng.choice("abcdefgh"), str(number)
        with acting_as(Caller(tenant)):
            if store.put(name, StoredResponse("x" * rng.choice([0, 3000, 9000, 11_000]), "")):
                made.append((tenant, name))
                latest[tenant] = name
        made = [each for each in made if get(*each)]  # oldest first, which keeps the order of use
        assert sum(get(*each).size_bytes for each in made) <= 40_000
        assert set(latest.items()) <= set(made)
