import multiprocessing
import os
import sys

import pytest
import structlog
from hypothesis import HealthCheck, settings

import sureframe
from sureframe.compat import installing
from sureframe.media.decode.packet_decoder import PacketDecoder
from sureframe.runtime.template import Template

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ |= {"SVT_LOG": "0", "AWS_EC2_METADATA_DISABLED": "true", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ |= {
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
}
collect_ignore = [] if "STANDIN_FOLDER" in os.environ else ["on_standin"]
TEMPLATE = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--first-backend", help="Run the exactness tests with this backend ahead of pyav.")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no process is left running one of them alone at the end."""
    slowest = ("standin", "cli", "examples", "scheduling", "ray", "distributed")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in slowest)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    """pytest names the running test in the environment, and each new environment needs a new template."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    os.environ.pop("PYTEST_CURRENT_TEST", None)


@pytest.fixture(autouse=True)
def warm_template(request):
    """Keep a template running from test to test, so that a test's workers start in milliseconds."""
    session = request.session
    former = session.stash.get(TEMPLATE, None)
    session.stash[TEMPLATE] = Template.join(session)
    if former not in (None, session.stash[TEMPLATE]):
        former.leave(session)


@pytest.fixture(scope="session")
def backends(request):
    first = request.config.getoption("--first-backend")
    return (first, "pyav") if first else ("pyav",)


@pytest.fixture(scope="session")
def decoder(backends):
    """Full-size frames, and no index cache. Only a file that has small reads again and again is kept."""
    with sureframe.Decoder(layout="THWC", backends=backends, index_cache=False) as shared:
        yield shared


@pytest.fixture
def pictures_decoded(monkeypatch):
    """The packet number of each picture that comes out of a decoder in this process."""
    found, decode = [], PacketDecoder._decode

    def counting(self, packet, **options):
        frames = decode(self, packet, **options)
        found.extend(frame.pts for frame in frames)
        return frames

    monkeypatch.setattr(PacketDecoder, "_decode", counting)
    return found


@pytest.fixture
def events():
    """A function from an event's name to those logged so far."""
    with structlog.testing.capture_logs() as logged:
        yield lambda name: [event for event in logged if event["event"] == name]
    structlog.reset_defaults()


@pytest.fixture
def install(monkeypatch):
    """sureframe.compat.install, which is undone after the test."""

    process = multiprocessing.current_process()
    monkeypatch.setattr(process, "_config", process._config.copy())
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    earlier = sys.modules.copy()
    for name in earlier:
        # Another test may have imported the real library.
        if name.partition(".")[0] in ("decord", "torchcodec"):
            del sys.modules[name]
    yield sureframe.compat.install
    for name in {*sys.modules, *earlier}:
        if name.partition(".")[0] in ("decord", "torchcodec"):
            sys.modules.pop(name, None)
            if name in earlier:
                sys.modules[name] = earlier[name]
    installing.options_for.clear()
