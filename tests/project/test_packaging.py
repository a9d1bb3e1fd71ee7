"""The package works when installed."""

import importlib.metadata
import json
import os
import shutil
import sys

import pytest

from truth import REPO, VIDEOS, run


@pytest.mark.parametrize(("origin", "compiler"), [("wheel", "cc"), ("git", "absent-compiler")])
def test_it_runs_the_main_job_when_installed_without_dali(tmp_path, monkeypatch, origin, compiler):
    monkeypatch.setenv("CC", compiler)
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPO / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "hatch_build.py"):
        shutil.copy(REPO / name, source)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run(["git", *step], cwd=source)
        requirement = f"git+{source.as_uri()}"
    else:
        run([*pip, "wheel", *offline, "-w", tmp_path, source])
        (requirement,) = tmp_path.glob("*.whl")
    run([*pip, "install", *offline, "--target", site, requirement])
    # The environment's other packages stand in for the dependencies. DALI, and the checkout, are left out.
    for path in importlib.metadata.distribution("av").locate_file("").iterdir():
        if not any(word in path.name for word in ("nvidia", "sureframe", "__pycache__")):
            (site / path.name).symlink_to(path)

    def sureframe(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return run(
            [sys.executable, "-S", site / "bin" / "sureframe", *arguments], cwd=tmp_path, env=environment
        )

    done = sureframe(
        "sample", VIDEOS / "degraded", VIDEOS / "broken", "--out", "out", "--quarantine", "q", "--json"
    )
    report = json.loads(done.stdout)
    assert report["counts"]["degraded"] == 5
    assert {file["attempts"][0]["reason"] for file in report["files"] if "attempts" in file} == {
        "not_installed"
    }
    sureframe("report", "q", "--html", "report.html")
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 5
    assert (site / "sureframe" / "backends" / "cuda" / "libforwarder.so").exists() == (compiler == "cc")
    assert ("no C compiler" in sureframe("doctor", "--backends", "nvdec").stdout) == (compiler != "cc")
