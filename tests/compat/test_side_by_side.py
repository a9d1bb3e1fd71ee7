"""With only install() added, a program gives what it gave on the real decord and torchcodec."""

import importlib.util
import pickle
import sys

import numpy as np
import pytest

import programs
import sides
from truth import difference, run

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("decord") and importlib.util.find_spec("torchcodec")),
    reason="decord or torchcodec is not installed",
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides")
    run([sys.executable, sides.__file__, folder])
    real, ours = (pickle.loads((folder / side).read_bytes()) for side in ("real", "stand_in"))
    if real["ffmpeg"] is None and not sides.FFMPEG.is_dir():
        pytest.skip("torchcodec needs FFmpeg's libraries: run make .venv-ffmpeg")
    assert (real["module"], ours["module"]) == ("torchcodec", "sureframe.compat.torchcodec")
    return real, ours


def assert_same(ours, real, where):
    for found in (real, ours):
        if isinstance(found, Exception):
            raise found
    if isinstance(real, np.ndarray):
        assert (ours.dtype, ours.shape) == (real.dtype, real.shape), where
        if real.dtype == np.uint8:
            most = difference(ours, real).max(initial=0)
            assert most <= 1, where
        else:
            np.testing.assert_allclose(ours, real, rtol=1e-6, atol=1e-9, err_msg=where)
    elif isinstance(real, dict):
        assert ours.keys() == real.keys(), where
        for name, part in real.items():
            assert_same(ours[name], part, f"{where}.{name}")
    elif isinstance(real, list | tuple):
        assert len(ours) == len(real), where
        for place, part in enumerate(real):
            assert_same(ours[place], part, f"{where}[{place}]")
    else:
        # torchcodec's metadata passes through JSON, which makes an int of a whole float.
        assert type(ours) is type(real) or (type(ours), type(real)) == (float, int), where
        assert ours == pytest.approx(real), where


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_program_gives_the_same(results, name):
    real, ours = results
    assert_same(ours[name], real[name], name)
