"""Runs tests/on_standin. A process can't unload a driver, so those tests get processes of their own."""

import sys

import pytest

import standin
from truth import REPO, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's driver is for Linux")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return standin.build(tmp_path_factory.mktemp("standin") / "driver")


@pytest.mark.parametrize(
    "name", sorted(path.name for path in (REPO / "tests" / "on_standin").glob("test_*.py"))
)
def test_the_gpu_path_on_the_stand_in_driver(environment, name):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/on_standin/{name}"]
    assert "skipped" not in run(command, cwd=REPO, env=environment).stdout.splitlines()[-1]
