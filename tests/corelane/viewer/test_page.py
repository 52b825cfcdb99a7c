"""The pages, in headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from faulty_kernels import arguments, broadcast
from viewed_kernels import MARKUP, clash, odd, product, rotate, viewed

import corelane as cl
from corelane.cli import main
from corelane.viewer.page import page as page_of

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium; `make chromium` installs it")


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Opens some HTML from a file, and fails if the page then logs an error or asks for anything else."""
    from playwright.sync_api import sync_playwright

    @contextmanager
    def open_page(html, size=None):
        path = tmp_path_factory.mktemp("page") / "page.html"
        path.write_text(html, encoding="utf-8")
        page, complaints, requests = context.new_page(), [], []
        page.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda request: requests.append(request.url))
        if size:
            page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
        page.goto(path.as_uri())
        yield page
        page.close()
        assert (complaints, requests) == ([], [path.as_uri()])

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        context = browser.new_context(viewport={"width": 1440, "height": 1500}, offline=True)
        context.set_default_timeout(120_000)
        yield open_page
        browser.close()


def click_within(page, selector, x, y):
    box = page.locator(selector).bounding_box()
    page.mouse.click(box["x"] + x(box["width"]), box["y"] + y)


def attributes(page, selector, name):
    return page.eval_on_selector_all(selector, "(nodes, name) => nodes.map((node) => node.getAttribute(name))", name)


def drawn(page):
    return page.evaluate("document.getElementById('timeline').toDataURL()")


def test_cores_the_slider_the_timeline_and_the_source_drive_each_other(opened):
    with opened(product((8, 8), "n150", 256, 32).html()) as page:
        assert page.locator("[data-core]").count() == 64 and page.locator("[data-bank]").count() == 12
        page.click("[data-core='19']")
        assert page.inner_text("#core-title") == "Core (2, 3)"
        assert attributes(page, "[data-flow]", "display").count("inline") == 2  # its row's tree and its column's

        states = [(attributes(page, "[data-thread]", "fill"), attributes(page, "[data-link]", "color"))]
        for share in (0.03, 0.4, 0.93):
            click_within(page, "#slider", lambda width, share=share: share * width, 8)
            states.append((attributes(page, "[data-thread]", "fill"), attributes(page, "[data-link]", "color")))
            assert page.inner_text("#clock").startswith("at ") and "multiply" in page.inner_text("#doing")
        for n in (0, 1):  # the cores' colours and the links' differ from the average, and from moment to moment
            moments = {tuple(state[n]) for state in states[1:]}
            assert len(moments) > 1 and tuple(states[0][n]) not in moments
        page.click("#whole")
        assert attributes(page, "[data-link]", "color") == states[0][1]

        before = drawn(page)
        page.click("#source >> text=acc += p @ q")
        assert drawn(page) != before
        page.click("#wiring [data-node]:has-text('done')")
        assert "done = cl.CircularBuffer" in page.inner_text("#source .on")

        click_within(page, "#timeline", lambda width: 155, 20 + 22 + 20 + 2 * 22 + 10)  # the start of `write`
        assert "done.wait()" in page.inner_text("#source .on")
        before = drawn(page)
        page.click("#zoom-in")
        assert drawn(page) != before
        page.click("#zoom-fit")
        assert drawn(page) == before


def test_a_page_opens_on_its_fault(opened):
    with opened(page_of([product()._study, viewed(rotate)._study, viewed(clash)._study])) as page:
        assert page.inner_text("#title") == "rotate" and page.inner_text("#fault-heading").startswith("Deadlock")
        assert page.locator("#parties li").count() == 3 and "ring.send" in page.inner_text("#source .on")
        page.click("#parties li >> nth=2")
        assert page.inner_text("#core-title") == "Core (0, 2)"
        assert "waits for core (0, 0) to receive" in page.inner_text("#doing")

        page.select_option("#scenes", "2")
        assert page.inner_text("#fault-heading").startswith("Race on out") and page.locator("#parties li").count() == 2
        page.select_option("#scenes", "0")
        assert (
            page.is_hidden("#fault") and page.is_visible("#roofline svg") and "predicted" in page.inner_text("#figures")
        )


def test_markup_stays_text_on_the_page_and_in_a_notebook(opened):
    view = viewed(odd)
    for html, frame in ((view.html(), 0), (view._repr_html_(), 1)):
        with opened(html) as page:
            inside = page.frames[frame]
            assert inside.text_content("#title") == MARKUP and "</script><img" in inside.inner_text("#source")
            assert inside.evaluate("[window.broken, document.images.length]") == [None, 0]


def test_the_dashboard(opened, tmp_path):
    path = tmp_path / "dashboard.html"
    assert main(["export-viz", "--devices", "h100,tpu_v5e,tpu_v5p,a100", "-o", str(path), "--title", MARKUP]) == 0
    with opened(path.read_text(encoding="utf-8")) as page:
        page.wait_for_selector("#traffic .point")
        assert page.text_content("h1") == MARKUP and page.locator("#rooflines .point").count() == 8
        assert "DRAM is the limit" in page.inner_text("body")
        tools = attributes(page, ".modebar-btn", "data-title")
        assert tools and not any("Share" in title for title in tools)


def is_in_sight(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


@pytest.mark.slow
def test_faults_open_with_their_parties_and_line_in_sight(opened):
    studies = [cl.view(broadcast, *arguments(mistake))._study for mistake in ("no signal", "no wait", "extra pop")]
    with opened(page_of(studies), (900, 600)) as page:
        assert page.inner_text("#fault-heading") == "Deadlock: a wait never ends"
        assert page.locator("#parties li").count() == 2 and "Nothing ever sets" in page.inner_text("#fault-hint")
        assert "sent.wait(1" in page.inner_text("#parties li >> nth=0") and is_in_sight(page, "#parties li")
        labels = page.eval_on_selector_all("#wiring [data-arc] text", "(all) => all.map((one) => one.textContent)")
        assert sum(label.startswith("signal") for label in labels) == 1  # a reset is none
        before = drawn(page)
        page.click("#source >> text=ready.increment")
        assert drawn(page) != before

        page.select_option("#scenes", "1")
        assert page.inner_text("#core-title") == "Core (0, 1)" and "never awaited" in page.inner_text("#fault-hint")
        assert "blocks" in page.text_content("#wiring .blamed:has([data-slot])")
        page.click("[data-core='0']")
        page.focus("#slider")
        page.keyboard.press("End")
        assert "waits for 2 on ready" in page.inner_text("#doing")  # it is stuck, and has not finished

        page.select_option("#scenes", "2")
        assert page.inner_text("#core-title") == "Core (0, 2)" and "blocks.pop()" in page.inner_text("#choice")


@pytest.mark.slow
def test_the_keyboard_finds_a_stall_its_block_and_its_sender(opened):
    with opened(cl.view(broadcast, *arguments()).html(), (1280, 720)) as page:
        page.focus("[data-core='0']")
        for key in ("ArrowRight", "ArrowRight", "Enter"):
            page.keyboard.press(key)
        assert page.inner_text("#core-title") == "Core (0, 2)"
        page.focus("#timeline")
        for key in ("ArrowRight", "ArrowDown"):
            page.keyboard.press(key)
        assert "block 0: x[0:32, 0:32] from core (0, 0)" in page.inner_text("#choice") and is_in_sight(page, "#choice")
        assert attributes(page, ".core.sender", "data-core") == ["0"]
        page.focus("#source .link >> nth=0")
        for key in ("ArrowDown", "Enter"):
            page.keyboard.press(key)
        assert "def broadcast" in page.inner_text("#source .on")


@pytest.mark.slow
def test_routes_links_and_the_critical_path(opened):
    with opened(product((4, 4), "n150", 256, 32).html(), (1280, 720)) as page:
        page.click("[data-core='6']")
        assert "relayed" in page.text_content("#wiring .relayed >> nth=0")
        page.click("#source >> text=shared_load(a")
        assert attributes(page, "[data-flow]", "display").count("inline") == 1
        assert page.locator("#program option:checked").text_content() == "all cores: read"

        page.click("#bounds .link")
        name = page.inner_text("#bounds .link").split("the busiest link: ")[1].strip()
        assert name in page.text_content("#chip .busiest") and is_in_sight(page, "#chip .busiest")
        assert len(set(attributes(page, "[data-link]", "color"))) > 3
        assert any(" from core (1, 1) to " in tip for tip in attributes(page, "[data-link]", "data-tip"))

        page.locator("#timeline").scroll_into_view_if_needed()
        for share in (0.3, 0.6, 0.9):
            click_within(page, "#timeline", lambda width, share=share: share * width, 30)
            assert page.inner_text("#tooltip").startswith(page.inner_text("#core-title"))

        before = drawn(page)
        page.mouse.wheel(0, -100)
        page.wait_for_timeout(100)
        assert drawn(page) == before  # only with Ctrl does the wheel zoom
        small = page.locator("#chip svg").bounding_box()["width"]
        page.click("#chip-in")
        assert page.locator("#chip svg").bounding_box()["width"] == pytest.approx(1.5 * small, rel=0.01)
