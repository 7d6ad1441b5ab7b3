import shutil

import numpy as np
import pytest

import lsqfront as lf
from tests.test_front import HOSTILE


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program)
        yield browser.new_context(offline=True).new_page()
        browser.close()


def opened(page, front, path):
    front.report(path)
    page.goto(path.as_uri())
    page.wait_for_selector("#curve .point")
    return page


def test_moving_along_the_curve_changes_the_image(local, page, tmp_path):
    image = np.random.default_rng(0).random((30, 40))
    built = lf.models.restore_image(image)
    problem = lf.Problem(
        {"fit": built.terms["fit"], HOSTILE: built.terms["smooth"]}, shape=(30, 40)
    )
    front = local.sweep(problem, HOSTILE, [0.01, 0.1, 1, 10, 100]).front()
    opened(page, front, tmp_path / "image.html").locator("#slider").fill("0")
    rough = page.get_attribute("#image", "src")
    box = page.locator("#curve .point").nth(3).bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_function("document.getElementById('slider').value === '3'")
    assert page.get_attribute("#image", "src") != rough
    assert (
        page.evaluate("document.getElementById('image').decode().then(() => image.naturalWidth)")
        == 40
    )
    assert page.locator("#rows tr").nth(1).locator("td").all_text_contents()[:2] == [HOSTILE, "10"]
    assert page.text_content(".xtitle") == f"{HOSTILE} cost"
    assert page.evaluate("window.hacked") is None


def test_a_path_is_drawn_in_the_plane(local, page, tmp_path):
    problem = lf.models.hovercraft([10, 20], [[1, 2], [3, -1]], exact=False)
    front = local.sweep(problem, "fuel", [1e-6, 1, 1e6]).front()
    opened(page, front, tmp_path / "path.html").locator("#slider").fill("0")
    end = page.evaluate("[lines.data[0].x.at(-1), lines.data[0].y.at(-1)]")
    np.testing.assert_allclose(end, [3, -1], atol=1e-4)
