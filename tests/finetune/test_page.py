import pytest
from playwright.sync_api import expect

from tests.support.browser import visit
from tests.support.files import TINY
from tests.support.finetune import begin, ended, losses
from tests.support.server import serve

pytestmark = pytest.mark.slow
BLUE_PIXELS = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
    .filter((red, at, all) => at % 4 === 0 && all[at + 2] > red + 100 && all[at + 3] > 200).length"""


def test_the_page_shows_progress_and_the_loss_curve(page, tmp_path):
    with serve(TINY) as server:
        visit(page, server.url)
        expect(page.locator("#jobs")).to_be_hidden()
        done = ended(server, begin(server, n_epochs=20, learning_rate=5e-3))
        ended(server, begin(server, b"<b>"), "failed")
        endless = begin(server, n_epochs=10_000)
        running, failed, succeeded = (page.locator("#jobs li").nth(place) for place in range(3))
        expect(running.locator(".detail")).to_contain_text("/10000: training loss=")
        assert 0 < running.locator("progress").evaluate("bar => bar.value") < 1
        expect(running.locator("progress")).to_be_visible()
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        server.openai.fine_tuning.jobs.cancel(endless.id)
        expect(running.locator(".state")).to_have_text("cancelled")
        expect(failed).to_contain_text("Line 1: The record is not valid JSON")
        expect(succeeded.locator(".name")).to_have_text(done.fine_tuned_model)
        first, *_, last = (round(loss, 4) for loss in losses(server, done))
        curve = succeeded.get_by_role("img", name=f"from {first} to {last} at step 20")
        assert curve.locator("canvas").evaluate(BLUE_PIXELS) > 100
