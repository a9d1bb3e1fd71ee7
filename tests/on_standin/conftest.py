"""To run these by themselves: python tests/standin python -m pytest tests/on_standin"""

import gc

import pytest

import sureframe
from sureframe.backends import dali
from sureframe.runtime import workers
from sureframe.worker.process_state import ProcessState

import standin


@pytest.fixture(scope="session")
def one_driver():
    return standin.Driver()


@pytest.fixture
def driver(one_driver, monkeypatch):
    """An H100 that never waits, and no warm decoder in this process."""
    one_driver.reset(create_ms=0, fps_1080p=1_000_000)
    monkeypatch.setattr(workers, "_state", ProcessState(is_subprocess=False))
    gc.collect()
    return one_driver


@pytest.fixture
def imitation(monkeypatch):
    """An imitation takes the place of DALI's GPU operator, here and in workers."""
    monkeypatch.setenv("STANDIN_DALI", "imitation")
    monkeypatch.setattr(dali, "_build", dali._build)
    monkeypatch.setattr(dali, "_is_installed", lambda: True)


@pytest.fixture
def on_nvdec(driver):
    """Makes decoders that try nvdec and then the CPU, and closes them afterwards.

    By default they decode in this process, where the GPU's errors aren't seen, and so trust the GPU.
    """
    made = []

    def make(**options):
        made.append(
            sureframe.Decoder(
                **{"backends": ["nvdec", "pyav"], "isolate": False, "trust_gpu": True, **options}
            )
        )
        return made[-1]

    yield make
    for decoder in made:
        decoder.close()
