"""The HTML report in Chromium."""

import pytest

from tests.support.browser import open_browser
from tests.support.report_samples import render_sample

MARKUP = '</title><script>window.hasRun = true</script><img src="image.png">'
BRIGHTNESS = "getComputedStyle(document.body).{}.match(/\\d+/g).reduce((sum, n) => sum + +n, 0) / 3"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def page_path(tmp_path):
    path = tmp_path / "report.html"
    path.write_text(render_sample(f"{MARKUP} {'x' * 300}", "html"))
    return path


def test_page_requests_nothing_and_runs_no_script(browser, page_path):
    browser.load_page(page_path, width=1200)
    assert MARKUP in browser.evaluate("document.querySelector('.answer').innerText")
    requests = browser.select_events("Network.requestWillBeSent")
    assert [request["request"]["url"] for request in requests] == [page_path.as_uri()]
    assert browser.evaluate("[!!window.hasRun, document.scripts.length]") == [False, 0]
    assert browser.select_events("Log.entryAdded") == []  # such as a style that the policy blocks


def test_policy_would_block_unescaped_markup(browser, page_path):
    page_path.write_text(page_path.read_text().replace("<main>", f"<main>{MARKUP}"))
    browser.load_page(page_path, width=1200)
    assert browser.evaluate("[!!window.hasRun, document.scripts.length]") == [False, 1]
    failures = browser.select_events("Network.loadingFailed")
    assert {failure["blockedReason"] for failure in failures} == {"csp"}


@pytest.mark.parametrize("width", [320, 700, 1200])
def test_page_does_not_overflow(browser, page_path, width):
    browser.load_page(page_path, width=width)
    browser.evaluate("document.querySelectorAll('details').forEach(item => item.open = true)")
    assert browser.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_colors_follow_color_scheme(browser, page_path, color_scheme):
    browser.load_page(page_path, width=400, color_scheme=color_scheme)
    background, text = (
        browser.evaluate(BRIGHTNESS.format(n)) for n in ("backgroundColor", "color")
    )
    assert (background - text if color_scheme == "light" else text - background) > 180
    keyword = "getComputedStyle(document.querySelector('.diff code .k')).color"
    page_path.write_text(render_sample("return 1", "html"))
    browser.load_page(page_path, width=400, color_scheme=color_scheme)
    assert browser.evaluate(keyword) != browser.evaluate("getComputedStyle(document.body).color")
