"""The HTML report, in headless Chromium with no network."""

import shutil

import pytest
import scenes
from playwright.sync_api import expect, sync_playwright

import sureframe
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.page import write_page
from sureframe.audit.scan.row_store import scan_journal

import numbered
from truth import DEGRADED, GOOD, class_folders, write

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium")
HOSTILE = "<img src=x onerror=document.title='hacked'>\"{{7*7}}<!--<script>"


@pytest.fixture
def show():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, trouble = browser.new_page(offline=True), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on(
            "request", lambda request: request.url.endswith("/report.html") or trouble.append(request.url)
        )

        def load(folder):
            write_page(Findings(folder), folder / "report.html", 200)
            page.goto((folder / "report.html").as_uri())
            return page

        yield load
        browser.close()
        assert trouble == []


def test_the_page_shows_counts_classes_charts_and_damage(show, tmp_path):
    data = class_folders(tmp_path / "data", 28, bad={0, 1, 2, 3, 4, 5})
    write(data / "dog" / "odd.webm", GOOD / "vp9.webm")
    write(data / "dog" / "hurt.mp4", DEGRADED / "damaged_frame.mp4")
    sureframe.scan(data, tmp_path)
    page = show(tmp_path)
    expect(page.locator("h1")).to_have_text("30 of 36 files are usable")
    expect(page.locator("#classes .bar").first).to_contain_text("35.3% lost (6 of 17)")
    expect(page.locator("#charts .rare")).to_contain_text(["vp9"])
    strip = page.locator(".strip img")
    strip.scroll_into_view_if_needed()
    expect(strip).to_have_js_property("naturalWidth", 910)
    line, mark = (page.locator(part).bounding_box() for part in (".line", ".line .damaged"))
    assert ((mark["x"] - line["x"]) / line["width"], mark["width"] / line["width"]) == pytest.approx(
        (0.5, 0.25), abs=0.01
    )
    page.select_option("#status", "degraded")
    expect(page.locator("#problems tbody tr")).to_contain_text(
        [f"sureframe probe --full --strict {data}/dog/hurt.mp4"]
    )


def test_duplicates_are_side_by_side_with_their_labels_as_text(show, tmp_path):
    write(tmp_path / "a.mp4", GOOD / "h264.mp4")
    write(tmp_path / "b.mkv", numbered.remux((GOOD / "h264.mp4").read_bytes(), "matroska"))
    write(tmp_path / "black.mp4", numbered.encode(frames=4, picture=lambda n: 0 * numbered.draw(n)))
    rows = [("a.mp4", "cat", 0), ("b.mkv", HOSTILE, 0), ("black.mp4", HOSTILE, 0), ("a.mp4", HOSTILE, 9)]
    records = [{"path": tmp_path / name, "label": label, "start": start} for name, label, start in rows]
    sureframe.scan(records, tmp_path, isolate=False)
    page = show(tmp_path)
    expect(page.locator("#finding-duplicates")).to_contain_text("1 group")
    expect(page.locator("#duplicates .group")).to_contain_text("their labels disagree")
    left, right = (image.bounding_box() for image in page.locator("#duplicates img").all())
    assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)
    for part in ("#duplicates", "#black", "#out-of-range"):
        expect(page.locator(part)).to_contain_text(HOSTILE)
    assert (page.locator("img").count(), "hacked" in page.title()) == (3, False)


def test_a_leak_is_side_by_side_under_the_names_of_its_inputs(show, tmp_path):
    write(tmp_path / "train" / "a.mp4", scenes.video(0))
    write(tmp_path / HOSTILE / "b.mp4", scenes.copy(0, "resized"))
    for name in ("train", HOSTILE):
        sureframe.scan(tmp_path / name, tmp_path, isolate=False)
    page = show(tmp_path)
    expect(page.locator("#leaks .input")).to_have_text(["train", HOSTILE])
    left, right = (image.bounding_box() for image in page.locator("#leaks img").all())
    assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)
    expect(page.locator("#near-duplicates figcaption")).to_contain_text(["96x64, 2.0 s", "48x32, 2.0 s"])
    assert (page.locator("img").count(), "hacked" in page.title()) == (4, False)


def test_names_and_labels_are_shown_as_text(show, tmp_path):
    write(tmp_path / "data" / HOSTILE / f"{HOSTILE}.mp4", DEGRADED / "cut_off_h264.mp4")
    write(tmp_path / "data" / "a<" / "script>\udcff.mp4", b"")
    sureframe.scan(tmp_path / "data", tmp_path)
    page = show(tmp_path)
    for part in ("#classes", "#filmstrips", "#problems"):
        expect(page.locator(part)).to_contain_text(HOSTILE)
    expect(page.locator("#problems")).to_contain_text("a</script>\\udcff.mp4")
    assert (page.locator("img").count(), "hacked" in page.title()) == (1, False)


def test_100000_problem_rows_can_be_paged_sorted_and_filtered(show, tmp_path):
    journal = scan_journal(str(tmp_path))
    row = {"time": 1, "status": "quarantined", "reason": "empty", "message": "the file is empty"}
    lines = (
        journal.encode(row | {"source": f"/data/{n:06}.mp4", "label": f"c{n % 400}"}) for n in range(100_000)
    )
    write(tmp_path / "scan" / "rows-1.jsonl", b"".join(lines))
    page = show(tmp_path)
    names = page.locator("#problems tbody td:first-child")
    expect(names).to_have_count(100)
    page.click("#next")
    expect(page.locator("#shown")).to_have_text("101 to 200 of 100,000")
    page.get_by_role("button", name="File").dblclick()
    expect(names.first).to_have_text("099999.mp4")
    page.fill("#filter", "EMPTY 04567")
    expect(names).to_have_count(11)
