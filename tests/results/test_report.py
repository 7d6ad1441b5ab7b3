import shutil

import numpy as np
import pytest

import lsqfront as lf
from tests.results.test_front import HOSTILE


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a front's report offline, far from Greenwich, and expects a silent console."""
    context, complaints = browser.new_context(offline=True, timezone_id="Pacific/Auckland"), []
    page = context.new_page()
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)

    def open_report(front, **options):
        front.report(tmp_path / "report.html", **options)
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_report
    context.close()
    assert complaints == []


def drawn(page, panel, field):
    return page.evaluate(f"document.querySelectorAll('.plot')[{panel}].{field}")


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_moving_along_the_curve_changes_the_image(local, opened):
    built = lf.models.restore_image(np.random.default_rng(0).random((90, 120)))
    terms = {"fit": built.terms["fit"], HOSTILE: built.terms["smooth"]}
    front = local.sweep(lf.Problem(terms, shape=(90, 120)), HOSTILE, [0.01, 0.1, 1, 10]).front()
    page = opened(front, at=0.37)
    assert page.text_content("output") == "0.37"
    chosen = drawn(page, 1, "data[0].source")
    page.mouse.move(*middle(page.locator("#curve .point").nth(4)))
    page.wait_for_function("document.getElementById('slider').value === '4'")
    assert drawn(page, 1, "data[0].source") != chosen
    assert page.locator("#rows tr").nth(1).locator("td").all_text_contents()[:2] == [HOSTILE, "10"]
    assert page.text_content("#curve .xtitle") == f"{HOSTILE} cost"
    page.click("#chosen")
    assert drawn(page, 1, "data[0].source") == chosen

    assert drawn(page, 4, "layout.xaxis.range") == [29.5, 89.5]
    across, up = middle(page.locator(".plot .nsewdrag").first)
    page.mouse.click(across - 40, up)
    page.wait_for_function("document.querySelectorAll('.plot')[4].layout.xaxis.range[0] < 20")
    page.click("#reset")
    page.wait_for_function("document.querySelectorAll('.plot')[4].layout.xaxis.range[0] == 29.5")

    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("document.documentElement.scrollWidth <= 360")
    assert page.evaluate("window.hacked") is None


def test_a_series_is_drawn_by_date_and_its_panels_zoom_together(local, opened):
    y = np.random.default_rng(0).random((9000, 2))
    y[777, 1] = 9
    dates = np.datetime64("1990-01-01") + np.arange(9000)
    front = local.sweep(lf.models.smooth(y), "smooth", [0.1, 10, 1000]).front()
    page = opened(front, positions=dates, labels=["day", HOSTILE])
    page.select_option("#column", "1")
    days, data = (drawn(page, 0, f"data[0].{axis}") for axis in "xy")
    assert days[np.argmax(data)] == f"{dates[777]}T00:00:00.000"
    assert page.text_content(".plot .ytitle") == HOSTILE
    across, up = middle(page.locator(".plot .nsewdrag").first)
    page.mouse.move(across, up)
    page.mouse.down()
    page.mouse.move(across + 60, up, steps=3)
    page.mouse.up()
    page.wait_for_function("document.querySelectorAll('.plot')[1].data[0].x[0] > '2002'")
    assert set(np.diff(np.array(drawn(page, 1, "data[0].x"), "M8[D]")).astype(int)) == {1}


def test_a_path_is_drawn_in_the_plane(local, opened):
    problem = lf.models.hovercraft([10, 20], [[1, 2], [3, -1]], exact=False)
    page = opened(local.sweep(problem, "fuel", [1e-6, 1, 1e6]).front())
    page.locator("#slider").fill("0")
    end = [drawn(page, 0, f"data[0].{axis}.at(-1)") for axis in "xy"]
    np.testing.assert_allclose(end, [3, -1], atol=1e-4)


def test_a_surface_has_a_slider_for_each_weight(local, opened):
    problem = lf.models.restore_image(np.random.default_rng(0).random((12, 9)))
    front = local.sweep(problem, {"smooth": [0.1, 1, 10], "size": [0.2, 2]}).front()
    page = opened(front, at={"smooth": 0.8, "size": 0.3})
    assert page.locator("output").all_text_contents() == ["0.8", "0.3"]
    page.locator("#slider1").fill("1")
    assert page.locator("output").all_text_contents() == ["1", "2"]
    labels = [text.strip() for text in page.locator("#curve .textpoint").all_text_contents()]
    assert sorted(labels) == ["0.1", "0.2", "1", "10", "2"]
