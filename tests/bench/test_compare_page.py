"""The page, in a real browser: Chromium from the PATH."""

import shutil
from xml.etree import ElementTree

import pytest
from benching import FROZEN, invoke, timed, variant
from playwright.sync_api import sync_playwright

LABEL = '<img src=x onerror="document.title=1"> $x^2$ & 显卡 ' + "long" * 30
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# For each chart: its smallest letters in pixels, the texts that leave it, and those that overlap another.
_MEASURE_CHARTS = """() => [...document.querySelectorAll('svg')].map(svg => {
  const frame = svg.getBoundingClientRect();
  const texts = [...svg.querySelectorAll('text')].map(text => [text, text.getBoundingClientRect()]);
  const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 3 && b.top < a.bottom - 3;
  const words = test => texts.filter(test).map(([text]) => text.textContent);
  return {
    letters: Math.min(...texts.map(([text]) => parseFloat(getComputedStyle(text).fontSize)))
      * frame.width / svg.viewBox.baseVal.width,
    outside: words(([, box]) => box.left < frame.left - 1 || box.right > frame.right + 1),
    overlapping: words(([text, box]) => texts.some(([other, second]) => other !== text && meet(box, second))),
  };
})"""


def results(folder):
    return [
        variant(folder / "a.json", throughput=timed(0.1)),
        variant(folder / "b.json", {"label": LABEL, "host": {"threads": 64}}, throughput=timed(0.05)),
        variant(folder / "c.json", {"roofline": None}, throughput=timed(0.01), delivered="float16"),
        variant(folder / "d.json", {"roofline": None}, throughput=None, status="crashed", cause=LABEL),
    ]


def test_the_summary_chart_is_sound_svg_that_carries_its_flags(tmp_path):
    invoke("compare", *results(tmp_path), "--svg", tmp_path / "chart.svg")
    words = " ".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert all(part in words for part in ("B: <img src=x", "1,280", "float16, batch 64", "unequal hosts"))


def test_a_result_with_no_time_at_all_still_has_a_page(tmp_path):
    outputs = [word for kind in ("html", "csv", "svg") for word in (f"--{kind}", tmp_path / f"out.{kind}")]
    invoke("compare", variant(tmp_path / "a.json", throughput=None, status="out of memory"), *outputs)
    assert "A ran out of memory" in (tmp_path / "out.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_is_readable_wide_and_narrow_and_labels_stay_text(tmp_path):
    file = tmp_path / "page.html"
    invoke("compare", *results(tmp_path), FROZEN, "--html", file)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        page, requests, messages = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(file.as_uri())
        assert (requests, messages, page.title()) == ([file.as_uri()], [], "Training benchmark")
        assert page.locator("img, script").count() == 0
        assert page.locator("article h3").nth(1).inner_text() == f"B: {LABEL}"
        assert "1,280 ±0.4% 2.00x A" in page.locator("h1 + div table").inner_text()
        for chart in ("Roofline", "Throughput", "Time split", "Time to accuracy", "Cost", "Energy"):
            assert page.get_by_role("img", name=chart).first.locator("svg").is_visible()
        text = page.inner_text("body")
        assert all(part in text for part in ("2.00x", "No ratio between A, B, E and C", "D crashed", "LeCun"))
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            for chart in page.evaluate(_MEASURE_CHARTS):
                assert (chart["outside"], chart["overlapping"], chart["letters"] >= 9) == ([], [], True)
        browser.close()
