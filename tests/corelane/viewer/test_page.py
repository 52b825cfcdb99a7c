"""The pages, in headless Chromium."""

import re
import shutil
from contextlib import contextmanager
from itertools import combinations, pairwise

import pytest
from faulty_kernels import arguments, broadcast
from viewed_kernels import MARKUP, attended, clash, layered, odd, product, rotate, summa, viewed

import corelane as cl
from corelane.cli import main
from corelane.viewer import svg, tracks
from corelane.viewer.page import page as page_of

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium; `make chromium` installs it")


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Opens some HTML from a file, and fails if the page then logs an error or asks for anything else."""
    from playwright.sync_api import sync_playwright

    @contextmanager
    def open_page(html):
        path = tmp_path_factory.mktemp("page") / "page.html"
        path.write_text(html, encoding="utf-8")
        page, complaints, requests = context.new_page(), [], []
        page.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
        page.close()
        assert (complaints, requests) == ([], [path.as_uri()])

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        context = browser.new_context(viewport={"width": 1280, "height": 720}, offline=True)
        context.set_default_timeout(60_000)
        yield open_page
        browser.close()


SCENES = {
    "matmul": lambda: product((4, 4), "n150", 256, 32),
    "attention": attended,
    "overflow": lambda: attended(huge=True),
    "summa": summa,
    "fused": layered,
    "cycle": lambda: viewed(rotate),
    "clash": lambda: viewed(clash),
    **{name: lambda name=name: cl.view(broadcast, *arguments(name)) for name in ("no signal", "no wait", "extra pop")},
    "broadcast": lambda: cl.view(broadcast, *arguments()),
    "measured": lambda: cl.view(broadcast, *arguments(), measure=True),  # last, since it has two scenes
}
SIZES = [(1280, 720), (900, 600)]
RECEIVED = r"\(([AB])\[(\d+):\d+, (\d+):\d+\](?: from core \((\d), (\d)\))?"  # or from the core itself
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def show(opened):
    """Shows a scene afresh, on the one page that has them all."""
    studies = [study for make in SCENES.values() for study in make()._shown]
    with opened(page_of(studies)) as page:

        def show_scene(name, size=SIZES[0], scheme="light"):
            page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
            page.emulate_media(color_scheme=scheme)
            page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
            page.click("#chip-tab")
            page.select_option("#scenes", str(list(SCENES).index(name)))
            page.evaluate("scrollTo(0, 0); document.getElementById('timeline-view').scrollTop = 0")
            return page

        yield show_scene


def click_timeline(page, label, share, above=False):
    """In the first row of that label, or just above it, at a share of the time in view."""
    top, height = page.evaluate(
        "(label) => timeline.rows.filter((r) => r.label === label).map((r) => [r.top, r.height])[0]", label
    )
    box = page.locator("#timeline").bounding_box()
    page.mouse.click(box["x"] + 130 + share * (box["width"] - 134), box["y"] + top + (-4 if above else height / 2))


def attributes(page, selector, name):
    return page.eval_on_selector_all(selector, "(nodes, name) => nodes.map((node) => node.getAttribute(name))", name)


def boxes(page, selector):
    return page.eval_on_selector_all(selector, "(nodes) => nodes.map((node) => node.getBoundingClientRect().toJSON())")


def drawn(page):
    return page.evaluate("document.getElementById('timeline').toDataURL()")


def routes(page):
    """What the routes on the chip say of themselves."""
    return page.locator("[data-flow][display='inline'] > title").all_text_contents()


def is_in_sight(page, selector):
    """On the screen, and not scrolled out of its panel."""
    seen = "(node) => new Promise((done) => new IntersectionObserver(([e]) => done(e.intersectionRatio)).observe(node))"
    return page.locator(selector).first.evaluate(seen) > 0.9


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_cores_the_slider_the_timeline_and_the_source_drive_each_other(opened):
    with opened(product((4, 4), "n150", 128, 32).html()) as page:
        assert page.locator("[data-core]").count() == 16 and page.locator("[data-bank]").count() == 12
        page.click("[data-core='11']")
        assert page.inner_text("#core-title") == "Core (2, 3)" and len(routes(page)) == 2  # its row's and its column's

        states = [(attributes(page, "[data-thread]", "fill"), attributes(page, "[data-link]", "color"))]
        for share in (0.03, 0.4, 0.93):
            page.click("#slider", position={"x": share * page.locator("#slider").bounding_box()["width"], "y": 8})
            states.append((attributes(page, "[data-thread]", "fill"), attributes(page, "[data-link]", "color")))
            assert page.inner_text("#clock").startswith("at ") and "multiply" in page.text_content("#doing")
        for n in (0, 1):  # the cores' colours and the links' differ from the average, and from moment to moment
            moments = {tuple(state[n]) for state in states[1:]}
            assert len(moments) > 1 and tuple(states[0][n]) not in moments
        page.click("#whole")
        assert attributes(page, "[data-link]", "color") == states[0][1]

        before = drawn(page)
        page.click("#source >> text=acc += p @ q")
        assert drawn(page) != before
        page.click("#core-title")
        page.click("#wiring [data-node]:has-text('done')")
        assert "done = cl.CircularBuffer" in page.inner_text("#source .on")

        click_timeline(page, "write", 0.01)
        assert "done.wait()" in page.inner_text("#source .on") and "computes it" in page.inner_text("#journey")
        before = drawn(page)
        page.click("#zoom-in")
        assert drawn(page) != before
        page.click("#zoom-fit")
        assert drawn(page) == before


def test_markup_stays_text_on_the_page_and_in_a_notebook(opened):
    view = viewed(odd)
    for html, frame in ((view.html(), 0), (view._repr_html_(), 1)):
        with opened(html) as page:
            inside = page.frames[frame]
            assert inside.text_content("#title") == MARKUP and "</script><img" in inside.inner_text("#source")
            assert inside.evaluate("[window.broken, document.images.length]") == [None, 0]


def test_a_page_opens_on_its_fault(opened):
    with opened(page_of([product(size=64)._study, viewed(rotate)._study])) as page:
        assert page.inner_text("#title") == "rotate" and page.inner_text("#fault-heading").startswith("Deadlock")
        assert page.locator("#parties li").count() == 3 and "ring.send" in page.inner_text("#source .on")
        page.click("#parties li >> nth=2")
        assert page.inner_text("#core-title") == "Core (0, 2)"
        assert "waits for core (0, 0) to receive" in page.text_content("#doing")
        page.select_option("#scenes", "0")
        assert (
            page.is_hidden("#fault") and page.is_visible("#roofline svg") and "predicted" in page.inner_text("#figures")
        )


@slow
def test_a_missing_wait_opens_on_its_party_and_points_at_the_signal(show):
    page = show("no wait")
    assert page.inner_text("#core-title") == "Core (0, 1)" and page.text_content("#chip .fault") == "1"
    assert "never awaited" in page.inner_text("#fault-hint")
    assert "blocks" in page.text_content("#wiring .blamed:has([data-slot])")
    page.click("#findings .link")
    assert "sent.set" in page.inner_text("#source .on") and page.inner_text("#source .on .flag") == "never awaited"
    page.click("[data-core='0']")
    page.press("#slider", "End")
    assert "waits for 2 on ready" in page.text_content("#doing")  # it is stuck, and has not finished


@slow
def test_a_missing_signal_is_named_with_every_core_that_it_stops(show):
    page = show("no signal")
    assert page.inner_text("#fault-heading") == "Deadlock: a wait never ends"
    assert page.locator("#parties li").count() == 2 and "Nothing ever sets" in page.inner_text("#fault-hint")
    labels = page.locator("#wiring [data-arc] text").all_text_contents()
    assert sum(label.startswith("signal") for label in labels) == 1  # a reset is none
    before = drawn(page)
    page.click("#source >> text=ready.increment")
    assert page.evaluate("new Set(palette.map(String)).size") > 2 and drawn(page) != before


@slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("name", "core", "line"),
    [
        ("no signal", (0, 1), "sent.wait"),
        ("extra pop", (0, 2), "blocks.pop()"),
        ("cycle", (0, 0), "ring.send"),
        ("clash", (0, 1), "out.block"),
    ],
)
def test_a_fault_opens_with_its_party_core_and_line_in_sight(show, name, core, line, size):
    page = show(name, size)
    assert page.inner_text("#core-title") == f"Core {core}" and line in page.inner_text("#source .on")
    assert all(is_in_sight(page, part) for part in ("#parties .on", "#fault-hint", "#source .on", ".core.on"))


@slow
def test_every_wait_for_a_receipt_names_its_tile_and_draws_its_sender(show):
    page = show("summa")
    page.click("[data-core='10']")
    receipts = 0
    for n in range(10):
        click_timeline(page, "read", 0.04 + 0.09 * n)
        if "receipt" in (text := page.inner_text("#choice")):
            receipts += 1
            tensor, top, left, row, column = re.search(RECEIVED, text).groups("2")
            assert (int(top) // 64, int(left) // {"A": 64, "B": 32}[tensor]) == (int(row), int(column))  # its owner
            assert attributes(page, ".core.sender", "data-core") == [str(4 * int(row) + int(column))]
            assert f"{tensor}[{top}:" in page.inner_text("#tooltip") and any("the send" in one for one in routes(page))
            assert "receives it" in page.inner_text("#journey .on") and is_in_sight(page, "#journey .on")
    assert receipts > 5 and "DRAM" in page.inner_text("#journey .step >> nth=0")


@slow
def test_a_block_of_a_tensor_is_followed_and_leads_to_those_that_it_was_made_from(show):
    page = show("matmul")
    page.click("#follow-tab")
    page.select_option("#tensors", label="a, as read")
    page.select_option("#blocks", label="a[32:64, 64:96]")
    steps = page.locator("#journey .step").all_inner_texts()
    assert "reads it from DRAM bank" in steps[0] and sum("uses it for acc" in step for step in steps) == 8
    assert attributes(page, ".core.visited", "data-core") == ["4", "5", "6", "7"]
    page.click("#journey .step:has-text('(1, 3) multiply uses it') >> nth=0")
    assert page.inner_text("#core-title") == "Core (1, 3)" and "acc += p @ q" in page.inner_text("#source .on")

    page.select_option("#tensors", label="out, as written")
    assert "writes it from slot 0 of done to DRAM" in page.inner_text("#journey")
    page.click("#journey .sources .link >> nth=0")
    assert page.locator("#blocks option:checked").text_content().startswith("a[0:32, ")


@slow
def test_the_step_that_overflows_is_a_click_away(show):
    page = show("overflow")
    page.click("#findings .link >> nth=0")
    assert (
        "T.gemm(queries, keys" in page.inner_text("#source .on")
        and page.inner_text("#source .on .flag") == "not finite"
    )
    assert "k[0, 1, 32:64, 0:32]" in page.text_content("#doing")
    assert "finite" not in show("attention").inner_text("#findings")  # its masks hold infinities, and no result does


@slow
def test_a_slow_line_is_flagged_in_sight_with_its_remedy(show):
    page = show("attention")
    (line, *_) = attended()._study.prediction.slow_lines
    assert is_in_sight(page, "#source .flag") and line.remedy.replace("`", "") in page.inner_text("#findings")
    page.click("#findings .link >> nth=0")
    assert page.inner_text("#source .on .number") == str(line.span.line)


@slow
@pytest.mark.parametrize(
    ("name", "line", "tensor"), [("summa", "broadcast(A", "`A"), ("matmul", "shared_load(a", "`a`")]
)
def test_a_line_shows_only_its_own_routes_and_one_sender(show, name, line, tensor):
    page = show(name)
    page.click("[data-core='6']")
    page.click(f"#source >> text={line}")
    assert routes(page) and all(tensor in route for route in routes(page))
    assert page.locator(f"[data-flow][display='inline'] rect[fill='{svg.TREE}']").count() == 1
    assert page.evaluate("runs(Number($('program').value), chosen.row)")  # or the rows of all cores would be blank


@slow
def test_a_measured_run_and_its_prediction_swap_at_one_core_and_line(show):
    page = show("measured")
    assert page.inner_text("#kind") == "measured" and "measured time" in page.inner_text("#figures")
    page.click("#follow-tab")
    page.select_option("#tensors", label="x, as read")
    assert "(0, 2) write writes it" in page.inner_text("#journey")
    page.click("[data-core='2']")
    page.click("#source >> text=sent.wait")
    page.click("#twin")
    assert page.inner_text("#kind") == "predicted" and page.inner_text("#twin") == "Show as measured"
    assert page.inner_text("#core-title") == "Core (0, 2)" and "sent.wait" in page.inner_text("#source .on")


@slow
def test_a_band_names_its_stage_and_leads_to_its_line(show):
    page = show("fused")
    page.focus("#timeline")
    press(page, "ArrowRight")
    assert ", in stage " in page.inner_text("#choice")
    click_timeline(page, "compute", 0.9, above=True)
    assert "compute is in stage 4 rms_norm" in page.inner_text("#tooltip")
    assert "ops.rms_norm" in page.inner_text("#source .on")
    page.press("#stages .link >> nth=2", "Enter")
    assert "ops.linear" in page.inner_text("#source .on") and show("matmul").is_hidden("#stages-panel")


@slow
def test_the_critical_path_leads_to_its_moment_core_and_line(show):
    page = show("attention")
    aside = page.evaluate(
        "scene.cores.findIndex((_, n) => !tracks.criticalThreads.values.some((t) => coreOf(t) === n))"
    )
    for share in (0.01, 0.3, 0.6, 0.9):
        page.click(f"[data-core='{aside}']")
        click_timeline(page, "critical path", share)
        tip = page.inner_text("#tooltip")
        assert tip.startswith(page.inner_text("#core-title")) and tip.endswith(page.inner_text("#source .on .number"))
        assert float(page.input_value("#slider")) == pytest.approx(share * tracks.TICKS, abs=tracks.TICKS / 300)


@slow
@pytest.mark.parametrize("name", ["matmul", "summa"])
def test_the_busiest_link_is_named_marked_and_clickable(show, name):
    page = show(name)
    page.click("#bounds .link")
    words = page.inner_text("#bounds .link").split("the busiest link: ")[1].strip()
    assert words in page.text_content("#chip .busiest") and words in page.inner_text("#choice")
    assert is_in_sight(page, "#chip .busiest") and len(set(attributes(page, "[data-link]", "color"))) > 2
    link = page.locator("[data-link][data-tip*=' from core (1, 1) to ']").first
    link.press("Enter")
    assert " from core (1, 1) to " in page.inner_text("#choice") and routes(page)
    page.press("#slider", "ArrowRight")
    assert "at this moment" in link.text_content()


@slow
def test_tab_reaches_everything_that_a_click_does(show):
    page, reached = show("no wait"), set()
    page.focus("#scenes")
    for _ in range(30):
        press(page, "Tab")
        reached.add(page.evaluate("document.activeElement.closest('[id]')?.id"))
    assert {"parties", "slider", "core-title", "chip", "source", "findings", "follow-tab", "timeline"} <= reached
    for name in ("matmul", "no wait"):
        clickable = "[...document.querySelectorAll('*')].filter((node) => node.onclick && !node.matches('.busiest'))"
        assert show(name).evaluate(f"{clickable}.every((node) => node.matches('button') || node.onkeydown)")


@slow
def test_the_keyboard_finds_a_core_a_stall_its_tile_and_a_line(show):
    page = show("broadcast")
    page.focus("[data-core='0']")
    press(page, "ArrowRight", "ArrowRight", "Enter")
    assert page.inner_text("#core-title") == "Core (0, 2)"
    page.focus("#timeline")
    press(page, "ArrowRight", "ArrowDown")
    assert "block 0: x[0:32, 0:32] from core (0, 0)" in page.inner_text("#choice")
    assert attributes(page, ".core.sender", "data-core") == ["0"]
    page.press("#journey .step >> nth=0", "Enter")
    assert page.inner_text("#core-title") == "Core (0, 0)" and "x.block(n, 0)" in page.inner_text("#source .on")
    page.focus("#source .link >> nth=0")
    press(page, "ArrowDown", "Enter")
    assert "def broadcast" in page.inner_text("#source .on")


@slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["attention", "no signal"])
def test_labels_are_readable_and_the_pictures_zoom(show, name, size):
    page = show(name, size)
    smallest = "(nodes) => Math.min(...nodes.map((node) => node.getAttribute('font-size') * node.getScreenCTM().a))"
    for tab, picture in (("#chip-tab", "#chip"), ("#core-title", "#wiring")):
        page.click(tab)
        assert page.eval_on_selector_all(f"{picture} text", smallest) >= 7.5
        small = page.locator(f"{picture} svg").bounding_box()["width"]
        page.click("#enlarge")
        assert page.locator(f"{picture} svg").bounding_box()["width"] == pytest.approx(1.5 * small, rel=0.01)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@slow
@pytest.mark.parametrize("size", SIZES)
def test_what_a_click_changes_is_in_sight_and_the_wheel_scrolls(show, size):
    page = show("matmul", size)
    click_timeline(page, "write", 0.05)
    assert all(
        is_in_sight(page, part) for part in ("#source .on", "#choice", ".core.on", "#journey .on", "#timeline-view")
    )
    page.click("#path .link >> nth=0")  # from below the first screen
    assert is_in_sight(page, "#source .on")

    page.evaluate("scrollTo(0, 0); document.getElementById('timeline-view').scrollTop = 1000")
    page.hover("#timeline-view")
    before = drawn(page)
    page.mouse.wheel(0, 200)
    page.wait_for_function("scrollY > 0")
    assert drawn(page) == before  # only with Ctrl does the wheel zoom


@slow
def test_a_zoomed_timeline_keeps_up_with_the_slider_and_with_play(show):
    page = show("matmul")
    page.click("#zoom-in", click_count=3)
    page.click("#slider", position={"x": 0.9 * page.locator("#slider").bounding_box()["width"], "y": 8})
    start = float(page.input_value("#slider"))
    assert page.evaluate("timeline.from <= chosen.time && chosen.time <= timeline.to && timeline.from > 0")
    page.click("#play")
    page.wait_for_function(f"chosen.time != {start}")
    page.click("#play")
    assert start < float(page.input_value("#slider")) < 0.99 * tracks.TICKS


@slow
def test_a_core_that_only_receives_has_no_plain_arrow_from_dram(show):
    page = show("matmul")
    sender = int(page.evaluate("scene.flows.find((flow) => flow.receivers.includes(6)).core"))
    counts = []
    for core in (sender, 6):
        page.click(f"[data-core='{core}']")
        counts.append(page.locator("#wiring .relayed").count())
    assert counts[0] < counts[1] == 2 and "relayed" in page.text_content("#wiring .relayed >> nth=0")


@slow
@pytest.mark.parametrize("name", ["summa", "no signal", "attention"])
def test_no_label_of_a_cores_diagram_covers_another(show, name):
    page = show(name)
    page.click("#core-title")
    for a, b in combinations(boxes(page, "#wiring .arc text, #wiring .frame"), 2):
        across, down = (
            min(a[high], b[high]) - max(a[low], b[low]) for low, high in (("left", "right"), ("top", "bottom"))
        )
        assert min(across, down) < 2


def luminance(colour):
    channels = (int(part) / 255 for part in re.findall(r"\d+", colour)[:3])
    linear = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in channels)
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_themes_have_contrast(show, scheme):
    page = show("matmul", scheme=scheme)

    def shade(selector, name):
        return luminance(page.locator(selector).first.evaluate("(node, name) => getComputedStyle(node)[name]", name))

    assert (shade("#source-panel", "backgroundColor") < 0.1) == (scheme == "dark")
    pairs = [
        (shade(text, "color"), shade("#source-panel", "backgroundColor")) for text in (".number", ".code", ".legend")
    ]
    for pair in (*pairs, (shade(".core text", "fill"), shade(".core .frame", "fill"))):
        assert (max(pair) + 0.05) / (min(pair) + 0.05) >= 4.5


@slow
def test_the_dashboard(opened, tmp_path):
    path = tmp_path / "dashboard.html"
    assert main(["export-viz", "--devices", "h100,tpu_v5e,tpu_v5p,b200,n150", "-o", str(path), "--title", MARKUP]) == 0
    with opened(path.read_text(encoding="utf-8")) as page:
        page.wait_for_selector("#traffic .point")
        assert page.text_content("h1") == MARKUP and page.locator("#rooflines .point").count() == 10
        compared, recommended = (row.split("\t") for row in page.locator("tr:has-text('n150')").all_inner_texts()[:2])
        assert compared[1] == "compute" and "256" in compared  # its ridge
        assert "stages" in recommended[1] and recommended[2] == "69.9 TFLOP/s" and "idle" in recommended[3]
        assert f"A tile of {recommended[1]} is predicted to allow 69.9" in page.inner_text("body")
        tools = attributes(page, ".modebar-btn", "data-title")
        assert tools and not any("Share" in title for title in tools)

        labels = sorted(boxes(page, "#traffic .bartext"), key=lambda box: box["top"])
        assert len(labels) == 15 and all(a["bottom"] <= b["top"] + 1 for a, b in pairwise(labels))
        page.locator("#rooflines").scroll_into_view_if_needed()
        roof = boxes(page, "#rooflines .js-line")[0]
        page.mouse.move(roof["right"] - 40, roof["top"] + 1)
        assert "the ridge is at 295" in page.text_content("#rooflines .hovertext")
