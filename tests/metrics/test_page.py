"""The status page in Chromium, against the real server."""

import re

import pytest
from playwright.sync_api import expect
from starlette.responses import Response

from batching.cli import keys
from batching.server import service
from tests.support.browser import visit
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.server import PATIENCE_S, serve, wait_until
from tests.support.status import LOOPING, NAME, message_where, registry_of, timestamped
from tests.support.tenants import ADMIN_KEY, add_tenant

pytestmark = pytest.mark.slow
expect.set_options(timeout=PATIENCE_S * 100)

OSLO = "What is the weather in Oslo?"
MARKUP = "<img src=x onerror=alert(1)>  <b>&amp;"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_the_buttons_load_sleep_and_unload_behind_a_prefix(page, start, backend, tmp_path, monkeypatch):
    def behind_prefix(*arguments, create_app=service.create_app, **options):
        app = create_app(*arguments, **options)

        async def proxy(scope, receive, send):
            path = scope.get("path", "/a/b/")  # the lifespan has none
            target = app if path.startswith("/a/b/") else Response(status_code=404)
            await target(scope | {"path": path.removeprefix("/a/b")}, receive, send)

        return proxy

    monkeypatch.setattr(service, "create_app", behind_prefix)
    missing = []
    page.on("response", lambda response: response.status == 404 and missing.append(response.url))
    visit(page, start(registry=registry_of(tmp_path, "a", "b")).url + "/a/b/")
    row = page.locator("#models li[data-key=b]")
    backend.loads.allow(0)
    button(page, "Load b").click()
    expect(button(page, "Load b")).to_have_attribute("aria-busy", "true")
    expect(row.locator(".state")).to_have_text(re.compile(r"loading \d+%"))
    expect(row.get_by_role("progressbar")).to_be_visible()
    backend.loads.allow(None)
    expect(row.locator(".state")).to_have_text("loaded")
    expect(row).to_contain_text(re.compile(r"MiB weights · [\d.]+ MiB cache"))
    expect(page.locator("#mems .legend")).to_have_text(re.compile(r"Weights (?!0 )[\d.]+ MiBCache (?!0 )"))
    expect(button(page, "Load b")).to_be_disabled()

    for action, state in (("Sleep", "asleep"), ("Unload", "unloaded")):
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(row.locator(".state")).to_have_text(state)
        expect(button(page, f"{action} b")).to_be_focused()
    expect(page.locator("#models li[data-key=a] .state")).to_have_text("unloaded")
    say(page, COUNT)
    expect(page.locator("#requests td").nth(1)).to_have_text("a")
    assert not missing


def test_an_update_neither_swallows_a_click_nor_moves_its_row(page, start, tmp_path):
    server = start(registry=registry_of(tmp_path, "a", "b"))
    visit(page, server.url)
    button(page, "Load a").hover()
    page.mouse.down()
    server.http.post("/load", json={"model": "b"})  # which would put b first
    expect(page.locator("#models .state")).to_have_text(["unloaded", "loaded"])
    page.mouse.up()
    expect(page.locator("#models .state")).to_have_text(["loaded", "loaded"])


def test_the_chat_streams_stops_and_remembers(page, start, backend, tmp_path):
    server = start("b", registry=registry_of(tmp_path, "a", "b"), temperature=0, stream_interval=0)
    message_where(server, lambda message: message["model"] == "b")
    visit(page, server.url)
    expect(page.get_by_role("combobox")).to_have_value("b")
    replies, outcomes = page.locator(".assistant"), page.locator("#requests td.state")
    backend.steps.allow(5)
    say(page, COUNT)
    expect(replies).to_contain_text("one")
    expect(page.locator("#queues b")).to_have_text("1")
    expect(page.get_by_label("Message")).to_be_focused()
    button(page, "Stop").click()
    expect(outcomes).to_have_text(["disconnected"])
    backend.steps.allow(None)
    part = replies.text_content()
    assert ANSWERS[COUNT].startswith(part) and part != ANSWERS[COUNT]

    with page.expect_request("**/completions") as sent:
        say(page, COUNT)
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == [COUNT, part, COUNT]
    expect(outcomes).to_have_count(2)
    expect(button(page, "Send")).to_be_enabled()
    expect(page.locator("#first_tokens b")).to_have_text(re.compile(r"[\d.]+ m?s"))
    expect(page.locator("#cache_hits b")).to_have_text(re.compile(r"\d+%"))

    button(page, "Clear").click()
    say(page, "Greet the world.")
    expect(replies).to_have_text([ANSWERS["Greet the world."]])


def test_reasoning_is_shown_apart_from_its_reply(page, start):
    visit(page, start(TINY, temperature=0).url)
    say(page, "Think, then add 2 and 3.")
    expect(page.locator(".reasoning")).to_have_text("Two and three make five.")
    expect(page.locator(".assistant")).to_have_text("The sum is 5.")


def test_names_errors_and_output_are_text(page, start, backend, tmp_path, monkeypatch):
    server = start(MARKUP, registry=registry_of(tmp_path, MARKUP), temperature=0)
    visit(page, server.url)
    say(page, OSLO)
    expect(page.locator(".assistant")).to_have_text(ANSWERS[OSLO])  # which has <tool_call> in it
    server.post("completions", model="<img src=y>", prompt="x")
    expect(page.locator("#requests td:nth-child(2)")).to_have_text(["<img src=y>", MARKUP])
    for shown in ("#models .name", "option"):
        expect(page.locator(shown)).to_have_text(MARKUP)

    button(page, f"Unload {MARKUP}").click()
    monkeypatch.setattr(backend.loads, "enter", lambda: int("<img src=z>"))
    button(page, f"Load {MARKUP}").click()
    say(page, MARKUP)
    for shown in ("#models .error", "#chat .error"):
        expect(page.locator(shown)).to_contain_text("<img src=z>")
    expect(page.locator(".user").last).to_have_text(MARKUP)
    assert page.locator("main img, tool_call").count() == 0


def test_it_says_why_the_cache_missed_and_why_a_reply_was_ended(page, start, short_loops):
    server = start(TINY)
    visit(page, server.url)
    server.chat(timestamped("</del><img src=y>"), max_tokens=1)
    expect(page.locator("#requests td.state")).to_have_text(["length"])
    expect(page.locator("#misses")).to_be_hidden()
    server.chat(timestamped(MARKUP), **LOOPING)
    expect(page.locator("#requests td.state")).to_have_text(["length (repetition)", "length"])
    expect(page.locator("#misses .name")).to_have_text(re.compile(r"Parted from an earlier prompt at token \d+ of"))
    expect(page.locator("#misses del")).to_contain_text("</del><img src=y>")
    expect(page.locator("#misses ins")).to_contain_text(MARKUP)
    expect(page.locator("#misses dd span").first).to_have_text("<|im_start|>system↵It is ")
    assert page.locator("main img, #misses dd b").count() == 0
    page.set_viewport_size({"width": 320, "height": 640})
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))


def test_it_says_when_the_server_is_gone_and_finds_the_next(page, monkeypatch):
    with serve(TINY) as server:
        visit(page, server.url)
        server.say(COUNT)
        expect(page.locator("#requests tbody")).to_contain_text(NAME)
    expect(page.locator("#health")).to_contain_text("disconnected")
    same_port = {"port": server.http.base_url.port}
    monkeypatch.setattr("tests.support.server.listen", lambda given: service.listen(given.model_copy(update=same_port)))
    with serve():
        expect(page.locator("#health")).to_have_text("ready")
        expect(page.get_by_text("No model is registered")).to_be_visible()
        expect(page.get_by_text("No request has ended")).to_be_visible()


def test_silence_counts_as_a_lost_connection(page, start, monkeypatch):
    monkeypatch.setattr("batching.metrics.status_feed.INTERVAL_S", PATIENCE_S)
    page.clock.install(time=0)
    page.clock.pause_at(1)
    visit(page, start().url)
    page.clock.run_for(8500)
    expect(page.locator("#health")).to_contain_text("disconnected")
    page.clock.run_for(1000)
    expect(page.locator("#health")).to_have_text("ready")


def test_fifty_long_names_fit_a_phone_in_light_and_dark(page, start, tmp_path):
    names = [f"{place}-{'VeryLong' * 15}" for place in range(50)]
    server = start(registry=registry_of(tmp_path, *names))
    server.post("completions", model=names[0], prompt="x")
    visit(page, server.url)
    expect(page.locator("#models li")).to_have_count(50)
    expect(page.locator("canvas")).to_have_count(6)
    for width in (1280, 700, 320):
        page.set_viewport_size({"width": width, "height": 640})
        wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))
        button(page, f"Load {names[-1]}").click(trial=True)
    for scheme, colour in {"dark": "rgb(16, 19, 24)", "light": "rgb(244, 245, 247)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_it_asks_for_the_key_and_again_when_that_is_revoked(page, start, tmp_path):
    def enter(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    file = tmp_path / "keys.json"
    key = add_tenant(file, "ann")
    addresses = []
    page.on("websocket", lambda socket: addresses.append(socket.url))
    server = start(TINY, key_file=file, api_key=ADMIN_KEY, temperature=0)
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.locator("main")).to_be_hidden()
    enter("wrong")
    expect(page.locator("#key .error")).to_contain_text("does not accept")
    enter(f" {key} ")
    expect(page.locator("#health")).to_have_text("ready")
    say(page, COUNT)
    expect(page.locator(".assistant")).to_have_text(ANSWERS[COUNT])
    expect(page.get_by_role("cell", name="ann")).to_be_visible()
    expect(button(page, f"Sleep {NAME}")).to_be_disabled()

    keys.main([str(file), "remove", "ann"])
    expect(page.locator("#key .error")).to_contain_text("does not accept")
    enter(ADMIN_KEY)  # it has characters that a subprotocol cannot hold
    button(page, f"Sleep {NAME}").click()
    expect(page.locator("#models .state")).to_have_text("asleep")
    expect(page.locator(".assistant")).to_have_count(0)
    page.get_by_role("link", name="Metrics").click()
    expect(page.locator("body")).to_contain_text("batching_requests_total")
    page.go_back()
    button(page, "Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert set(addresses) == {server.url.replace("http", "ws") + "/ws/status"}
