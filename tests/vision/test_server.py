"""Images through the official clients and a real server."""

import base64
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image, ImageDraw

from batching.registry.hub import download
from batching.vision.prompt import UNSEEN_IMAGE_TEXT
from tests.support.chat import calling
from tests.support.dialects import anthropic_client, ollama_client
from tests.support.files import ANSWERS, COUNT
from tests.support.images import distance
from tests.support.server import serve, user
from tests.support.vision import data_url, file_of, picture, showing
from tests.support.vision_reference import CONVERTED
from tests.support.vision_requests import FIRST, IDS, QUESTION, SECOND, scored


def test_images_and_text_at_once_match_transformers(seeing, qwen):
    prompts = [[FIRST, QUESTION], [COUNT], ["Compare ", SECOND, " with ", picture(2, 24, 64)], [QUESTION]]
    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(lambda parts: scored(seeing, showing(*parts)), prompts))
    for parts, (answer, tops) in zip(prompts, results, strict=True):
        assert answer.prompt_token_ids == qwen[1].prepare(parts)[0]
        assert distance(tops, qwen[1].logprobs(parts, answer.choices[0].token_ids)) < 1e-3


def test_the_prefix_cache_goes_by_the_pixels(seeing):
    def cached(image):
        usage = seeing.chat([showing(image, QUESTION)], max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    image = picture(3)
    assert cached(image) == 0
    assert cached(file_of(image, "BMP")) > 35  # which is how many tokens it has
    image.putpixel((55, 39), (0, 0, 0))
    assert cached(image) == 0


def test_every_dialect_shows_the_model_the_same_image(seeing):
    def replies(image):
        data, model = base64.b64encode(file_of(image)).decode(), seeing.model
        source = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        blocks = [{"role": "user", "content": [source, {"type": "text", "text": QUESTION}]}]
        parts = [{"type": "input_image", "image_url": data_url(image)}, {"type": "input_text", "text": QUESTION}]
        options, turn = {"temperature": 0, "num_predict": 16}, user(QUESTION)[0] | {"images": [data]}
        chat = seeing.chat([showing(image, QUESTION)], max_tokens=16)
        counted = claude.messages.count_tokens(model=model, messages=blocks).input_tokens
        assert counted == chat.usage.prompt_tokens == seeing.http.post("/tokenize", json=whole(image)).json()["count"]
        greedy = {"model": model, "extra_body": {"temperature": 0}}
        return {
            chat.choices[0].message.content,
            seeing.openai.responses.create(input=user(parts), max_output_tokens=16, **greedy).output_text,
            claude.messages.create(messages=blocks, max_tokens=16, **greedy).content[0].text,
            "".join(each.message.content for each in ollama.chat(model, [turn], options=options, stream=True)),
            ollama.generate(model, QUESTION, images=[data], options=options).response,
        }

    def whole(image):
        return {"messages": [showing(image, QUESTION)]}

    with anthropic_client(seeing) as claude, ollama_client(seeing) as ollama:
        [first], [second] = replies(FIRST), replies(SECOND)
        assert first != second and "vision" in ollama.show(seeing.model).capabilities


def test_an_image_in_a_tool_s_result_and_a_quoted_marker(seeing):
    call, result = calling(("look", {"at": "<|image_pad|>"}))
    talk = [*user("Write <|image_pad|>."), call]
    first, second = (scored(seeing, *talk, result | showing(each, role="tool")) for each in (FIRST, SECOND))
    assert first[0].prompt_token_ids.count(384) == 35 and first[1] != second[1]


def test_a_picture_is_what_a_viewer_would_show(seeing):
    def seen(file):
        return scored(seeing, showing(file), max_tokens=1)[1][0]

    turned = Image.Exif()
    turned[0x0112] = 6
    clear, white, grey = FIRST.convert("RGBA"), FIRST.copy(), FIRST.convert("L")
    clear.paste((0, 0, 0, 0), (0, 0, 20, 20))
    white.paste("white", (0, 0, 20, 20))
    deep = grey.convert("I").point(lambda value: value * 257).convert("I;16")
    for given, shown in [
        (file_of(FIRST.rotate(90, expand=True), exif=turned), FIRST),
        (file_of(FIRST, "WEBP", lossless=True), FIRST),
        (file_of(grey, "GIF", save_all=True, append_images=[SECOND]), grey.convert("RGB")),
        (clear, white),
        (deep, grey.convert("RGB")),
    ]:
        assert seen(given) == pytest.approx(seen(shown), abs=1e-4)


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (b"<svg/>", "not one of PNG, JPEG"),
        (file_of(FIRST)[:900], "damaged"),
        (file_of(Image.new("1", (9000, 8000))), "--max-image-pixels"),
        (file_of(Image.new("1", (1_000_001, 1))), "a side of more than 1,000,000"),
    ],
    ids=["vector", "cut", "huge", "thin"],
)
def test_a_bad_image_is_named_by_its_number(file, problem, seeing):
    with pytest.raises(openai.BadRequestError, match=f"Image 2 cannot be used: .*{problem}"):
        seeing.chat([showing(FIRST, file)])


def test_images_that_overflow_the_context(seeing):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 640"):
        seeing.chat([showing(*[FIRST] * 40)])


def test_a_text_model_refuses_a_new_image_and_goes_on_after_an_old_one(tiny_server, caplog):
    with pytest.raises(openai.BadRequestError, match="takes only text, as it has no vision tower"):
        tiny_server.chat([showing(FIRST, COUNT)])
    call, _ = calling(("look", {}))
    reply = {"role": "assistant", "content": "Hm."}
    for opening, closing, role in (([], [reply, *user(COUNT)], "user"), ([*user(COUNT), call], [], "tool")):
        caplog.clear()
        given = (showing(b"never opened", role=role), {"role": role, "content": UNSEEN_IMAGE_TEXT})
        shown, plain = (tiny_server.chat([*opening, each, *closing], max_tokens=1, extra_body=IDS) for each in given)
        assert shown.prompt_token_ids == plain.prompt_token_ids and "1 earlier images became" in caplog.text
    assert tiny_server.say(COUNT) == ANSWERS[COUNT]


def test_a_gguf_model_sees_after_a_sleep_and_its_tower_can_be_left_out():
    with serve(CONVERTED / "gemma3") as server:
        before = scored(server, showing(FIRST))[1]
        assert server.http.post("/sleep").is_success
        assert scored(server, showing(FIRST))[1][0] == pytest.approx(before[0], abs=1e-4)
        assert scored(server, showing(SECOND))[1][0] != pytest.approx(before[0], abs=1e-4)
    with serve(CONVERTED / "gemma3", max_image_tokens=0) as server:
        with pytest.raises(openai.BadRequestError, match="--max-image-tokens is 0"):
            server.chat([showing(FIRST)])
        assert server.chat(COUNT, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.slow
def test_smolvlm_answers_as_in_transformers():
    import torch
    import transformers

    folder = download("HuggingFaceTB/SmolVLM-256M-Instruct")
    image, question = Image.new("RGB", (640, 300), "white"), "What color is the circle?"
    ImageDraw.Draw(image).circle((320, 150), 110, "red")
    with serve(folder, max_image_tokens=64) as server:  # one tile, as each takes a CPU seconds
        answer, tops = scored(server, showing(image, question), max_tokens=12, logit_bias={})
    [choice] = answer.choices
    assert "red" in choice.message.content.lower() and choice.finish_reason == "stop"

    processor = transformers.AutoProcessor.from_pretrained(folder, size={"longest_edge": 512}, do_image_splitting=False)
    text = processor.apply_chat_template(
        user([{"type": "image"}, {"type": "text", "text": question}]), add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], return_tensors="pt")
    assert answer.prompt_token_ids == inputs.input_ids[0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.tensor([answer.prompt_token_ids + choice.token_ids[:-1]])
    with torch.no_grad():
        logits = model(tokens, pixel_values=inputs.pixel_values).logits[0, -len(tops) :]
    assert distance(tops, logits.log_softmax(1)) < 1e-3
