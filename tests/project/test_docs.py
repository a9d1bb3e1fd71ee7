"""Every snippet in the README and docs runs, and what they link to or cite exists."""

import dataclasses
import doctest
import inspect
import os
import re
import runpy
import sys

import pytest

import sureframe
from sureframe.options.keywords import DecoderOptions

from truth import BROKEN, GOOD, REPO, run, write

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """A working folder with the files that the examples name."""
    files = {"video.mp4": "h264.mp4", "data/cat/a.mp4": "hevc.mp4", "data/dog/b.webm": "vp9.webm"}
    for name, fixture in files.items():
        write(tmp_path / name, GOOD / fixture)
    write(tmp_path / "broken.mp4", BROKEN / "web_page.mp4")
    write(tmp_path / "train.csv", b"path,label\ndata/cat/a.mp4,cat\nbroken.mp4,cat\ndata/dog/b.webm,dog\n")
    write(tmp_path / "test.csv", b"path,label\nvideo.mp4,cat\n")
    write(tmp_path / "clips.csv", b"Class,FileName\ncat,a.mp4\ndog,b.webm\n")
    monkeypatch.chdir(tmp_path)


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_snippets_run(page, example_files, install, monkeypatch):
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


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_cited_tests_exist(page):
    tests = "".join(path.read_text() for path in (REPO / "tests").rglob("test_*.py"))
    assert [
        name for name in re.findall(r"`(test_\w+)`", page.read_text()) if f"def {name}(" not in tests
    ] == []
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    sections = re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text())
    assert [link for link in sections if link[1] not in anchors(page.parent / (link[0] or page.name))] == []


def test_the_reference_is_current():
    page = runpy.run_path(str(REPO / "docs" / "api_page.py"))["page"]()
    assert (REPO / "docs" / "api.md").read_text() == page, "run python docs/api_page.py"


def test_the_reference_names_all_that_is_public():
    words = set(re.findall(r"\w+", (REPO / "docs" / "api.md").read_text()))
    public = set(sureframe.__all__) - {"__version__"}
    for kind in (sureframe.Clip, sureframe.Batch, sureframe.VideoInfo):
        public |= {field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")}
    for call in (
        sureframe.Decoder,
        sureframe.VideoLoader,
        sureframe.VideoDataset,
        sureframe.scan,
        sureframe.prepare,
    ):
        public |= set(inspect.signature(call).parameters) - {"decoder_options"}
    assert public - words == set()


def public_callables():
    """Each exported function and class, and each of those classes' own public methods."""
    for name in sureframe.__all__:
        if callable(value := getattr(sureframe, name)):
            yield name, value
            for member, method in vars(value).items() if isinstance(value, type) else ():
                # These take types that aren't exported, so they are the engine's and not the user's.
                is_internal = member in (
                    "pick",
                    "pick_at",
                    "place",
                    "span",
                    "draw",
                    "size_for",
                    "latest",
                    "latest_for",
                    "record",
                )
                if inspect.isfunction(method) and not member.startswith("_") and not is_internal:
                    yield f"{name}.{member}", method


PUBLIC = dict(public_callables())


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_names_every_argument_and_has_an_example_that_runs(name, example_files):
    value = PUBLIC[name]
    text = inspect.getdoc(value)
    is_plain = name in ("Reason", "Backend")  # Their signatures are the standard library's.
    arguments = set() if is_plain else set(inspect.signature(value).parameters) - {"self"}
    arguments = {argument for argument in arguments if not argument.startswith("_")}
    if "Decoder``" in text and name != "Decoder":
        arguments -= set(DecoderOptions.__annotations__)
    assert arguments - set(re.findall(r"\w+", text)) == set()
    example = doctest.DocTestParser().get_doctest(text, {"sureframe": sureframe}, name, None, 0)
    needs_example = "." not in name or (arguments and not name.startswith("Backend."))
    assert example.examples or not needs_example
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0
