"""Runs tests/on_standin. A process can't unload a driver, so those tests get a process of their own."""

import sys

import pytest

import standin
from truth import REPO, run


@pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's driver is for Linux")
def test_the_gpu_path_on_the_stand_in_driver(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/on_standin"]
    assert (
        "skipped"
        not in run(command, cwd=REPO, env=standin.build(tmp_path / "driver")).stdout.splitlines()[-1]
    )
