"""Every snippet in the README and docs runs, and what they link to or cite exists."""

import dataclasses
import inspect
import os
import re
import sys

import pytest

import sureframe

from truth import BROKEN, GOOD, REPO, run, write

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    files = {"video.mp4": "h264.mp4", "data/cat/a.mp4": "hevc.mp4", "data/dog/b.webm": "vp9.webm"}
    for name, fixture in files.items():
        write(tmp_path / name, GOOD / fixture)
    write(tmp_path / "broken.mp4", BROKEN / "web_page.mp4")
    write(tmp_path / "train.csv", b"path,label\ndata/cat/a.mp4,cat\nbroken.mp4,cat\ndata/dog/b.webm,dog\n")
    write(tmp_path / "clips.csv", b"Class,FileName\ncat,a.mp4\ndog,b.webm\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    names = {}
    for code in snippets(page, "python"):
        exec(code, names)
    commands = [line for block in snippets(page, "sh") for line in block.splitlines()]
    for command in commands:
        if command.startswith("make "):
            run(["make", "--dry-run", command.split()[1]], cwd=REPO)
        elif not command.startswith("pip install ."):  # test_packaging.py installs it.
            run(["bash", "-c", command])
    assert names or commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_cited_tests_exist(page):
    tests = "".join(path.read_text() for path in (REPO / "tests").glob("test_*.py"))
    assert [
        name for name in re.findall(r"`(test_\w+)`", page.read_text()) if f"def {name}(" not in tests
    ] == []
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_all_that_is_public():
    words = set(re.findall(r"\w+", (REPO / "docs" / "api.md").read_text()))
    public = set(sureframe.__all__) - {"__version__"}
    for kind in (sureframe.Clip, sureframe.Batch, sureframe.VideoInfo):
        public |= {field.name for field in dataclasses.fields(kind)}
    for call in (
        sureframe.Decoder,
        sureframe.VideoLoader,
        sureframe.VideoDataset,
        sureframe.scan,
        sureframe.prepare,
    ):
        public |= set(inspect.signature(call).parameters) - {"decoder_options"}
    assert public - words == set()
