"""Each option of ``scan``, ``prepare`` and their commands is honoured or refused.

Every name that an entry point accepts needs a case here, in which a value changes what comes of the job.
"""

import inspect
import io
import json

import processes
import pytest
import typer
from commands import command
from PIL import Image

import sureframe
from sureframe.audit.options import PrepareOptions, ScanOptions
from sureframe.cli.app import app
from sureframe.options.keywords import DecoderOptions

import numbered
import sounds
from own_backends import Counting
from servers import Server
from truth import DEGRADED, GOOD, write

SMALL = (48, 64)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")

    def moving_at_the_left(number):
        picture = numbered.draw(3, 0, (48, 256))
        picture[:, :8] = 25 * number
        return picture

    still = io.BytesIO()
    Image.fromarray(numbered.draw(0, 0, SMALL)).save(still, "JPEG")
    files = {
        "still.jpg": still.getvalue(),
        "a.mp4": numbered.encode(frames=8, size=SMALL),
        "edge.mp4": numbered.encode(
            frames=8, size=(48, 256), picture=moving_at_the_left, options={"qp": "0"}
        ),
        "cut.mp4": DEGRADED / "cut_off_h264.mp4",
        "hdr.mp4": GOOD / "hevc_hdr.mp4",
        "wide.mp4": GOOD / "h264_anamorphic.mp4",
        "fields.ts": GOOD / "h264_interlaced.ts",
        "sound.mp4": sounds.with_sound("mp4", "aac"),
        "m.csv": b"path,other,label,kind,from,to\na.mp4,absent.mp4,cat,tabby,0.04,0.2\n",
        "list.txt": b"a.mp4 1 2\n",
        "stills.csv": b"path\nstill.jpg\n",
    }
    for name, content in files.items():
        write(folder / name, content)
    write(folder / "splits" / "train" / "a.mp4", files["a.mp4"])
    write(folder / "splits" / "val" / "b.mp4", b"")
    return folder


# For each option: a source, the options of one run, and those that the other run adds.
OF_BOTH = {
    "root": ("m.csv", {}, {"root": "/absent"}),
    "path": ("m.csv", {}, {"path": "other"}),
    "label": ("m.csv", {}, {"label": "kind"}),
    "start": ("m.csv", {}, {"start": "from"}),
    "end": ("m.csv", {}, {"end": "to"}),
    "format": ("list.txt", {"format": "slowfast"}, {"format": "dali"}),
    "split": ("splits", {"split": "all"}, {"split": "train"}),
    "shard": ("a.mp4", {"shard": (0, 2)}, {"shard": (1, 2)}),
    "on_damage": ("cut.mp4", {}, {"on_damage": "reject"}),
    "max_pixels": ("a.mp4", {}, {"max_pixels": 100}),
    "max_frames": ("a.mp4", {}, {"max_frames": 2}),
    "images": ("stills.csv", {}, {"images": True}),
}
OF_SCAN = OF_BOTH | {
    "depth": ("a.mp4", {}, {"depth": "index"}),
    "size": ("edge.mp4", {"crop": 48}, {"size": (48, 48)}),
    "crop": ("edge.mp4", {}, {"crop": 32}),
    "fit": ("edge.mp4", {}, {"fit": "crop"}),
    "max_output_bytes": ("a.mp4", {}, {"max_output_bytes": 100}),
    "audio": ("sound.mp4", {"max_output_bytes": 200_000}, {"audio": 48000}),
}
OF_PREPARE = OF_BOTH | {
    "size": ("a.mp4", {}, {"size": 40}),
    "fps": ("a.mp4", {}, {"fps": 10}),
    "gop": ("a.mp4", {}, {"gop": 2}),
    "crf": ("a.mp4", {}, {"crf": 40}),
    "audio": ("sound.mp4", {"size": 16}, {"audio": True}),
    "crop": ("a.mp4", {}, {"crop": 32}),
    "fit": ("a.mp4", {"size": (48, 48)}, {"fit": "pad"}),
    "antialias": ("a.mp4", {"size": (16, 16)}, {"antialias": False}),
    "interpolation": ("a.mp4", {"size": 40}, {"interpolation": "bicubic"}),
    "square_pixels": ("wide.mp4", {"size": 48, "fps": 2}, {"square_pixels": False}),
    "deinterlace": ("fields.ts", {"size": 48, "fps": 2}, {"deinterlace": False}),
    "hdr": ("hdr.mp4", {"size": 48, "fps": 2}, {"hdr": "keep"}),
}
# These change how the work is done, and each has a test of its own below. Ray's are in test_ray.py.
OF_RUNNING = {
    "isolate",
    "workers",
    "timeout",
    "retries",
    "storage_options",
    "index_cache",
    "stream",
    "progress",
}
OF_RAY = {"engine", "address"}
OF_GPUS = {"schedule", "gpu_sessions", "gpu_memory", "trust_gpu"}
OF_OUTPUTS = {"quarantine", "cut_spans", "fast_read"}
"""The last two are in test_prepare_spans.py."""


def accepted(job, options):
    parameters = inspect.signature(job).parameters.values()
    return {one.name for one in parameters if one.kind is one.KEYWORD_ONLY} | set(options.__annotations__)


def test_every_option_that_is_accepted_has_a_case():
    rest = OF_RUNNING | OF_RAY | {"backends"}
    assert accepted(sureframe.scan, ScanOptions) == set(OF_SCAN) | rest | OF_GPUS
    assert accepted(sureframe.prepare, PrepareOptions) == set(OF_PREPARE) | rest | OF_OUTPUTS


def outcome(job, source, folder, options):
    """What a user gets, without the fields in which a job only notes its options."""
    result = job(source, folder, isolate=False, index_cache=False, **options)
    if job is sureframe.prepare:
        manifest = (folder / "manifest.csv").read_text()
        return result.counts, manifest, [path.read_bytes() for path in sorted(folder.rglob("*.mp4"))]
    lines = [
        json.loads(line) for path in folder.glob("scan/rows-*") for line in path.read_text().splitlines()
    ]
    latest = {line["source"]: line for line in sorted(lines, key=lambda line: line["time"])}
    facts = [[row.get(name) for name in ("status", "label", "rows", "frozen")] for row in latest.values()]
    return result.counts, facts


CASES = [(sureframe.scan, name, case) for name, case in OF_SCAN.items()]
CASES += [(sureframe.prepare, name, case) for name, case in OF_PREPARE.items()]


@pytest.mark.parametrize(
    ("job", "name", "case"), CASES, ids=[f"{job.__name__}-{name}" for job, name, _ in CASES]
)
def test_an_option_changes_the_result_even_where_an_earlier_run_left_one(data, tmp_path, job, name, case):
    source, usual, changed = case
    assert name in changed
    before = outcome(job, data / source, tmp_path / "a", usual)
    # A file that a deeper scan has examined is not examined again.
    folder = tmp_path / ("b" if name == "depth" else "a")
    assert outcome(job, data / source, folder, usual | changed) != before


@pytest.mark.parametrize(
    ("job", "options"), [(sureframe.scan, ScanOptions), (sureframe.prepare, PrepareOptions)]
)
def test_every_other_option_of_a_decoder_is_refused_before_any_work(data, tmp_path, job, options):
    others = set(DecoderOptions.__annotations__) - accepted(job, options) - {"quarantine"}
    assert {"layout", "short", "tolerance", "frame_cache"} <= others
    for name in others:
        with pytest.raises(TypeError, match=name):
            job(data / "a.mp4", tmp_path / "out", **{name: None})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (sureframe.scan, {"size": 32, "depth": "index"}),
        (sureframe.scan, {"audio": 16000, "depth": "index"}),
        (sureframe.scan, {"backends": [Counting()], "depth": "index"}),
        (sureframe.scan, {"crop": sureframe.RandomCrop(32), "size": None}),
        (sureframe.scan, {"schedule": "fastest"}),
        (sureframe.scan, {"gpu_sessions": 2}),
        (sureframe.scan, {"gpu_memory": 1 << 30}),
        (sureframe.scan, {"trust_gpu": True}),
        (sureframe.scan, {"address": "127.0.0.1:1"}),
        (sureframe.prepare, {"backends": ["nvdec", "pyav"]}),
        (sureframe.prepare, {"crop": sureframe.RandomCrop(32)}),
        (sureframe.prepare, {"crop": 33}),
        (sureframe.prepare, {"size": (48, 10_000)}),
    ],
)
def test_a_value_that_could_have_no_effect_is_refused(data, tmp_path, job, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        job(data / "a.mp4", tmp_path / "out", **options)


@pytest.mark.parametrize("job", [sureframe.scan, sureframe.prepare])
def test_the_options_for_workers_and_caches_are_honoured(data, tmp_path, job):
    def workers(folder, **options):
        """The most that ran at once."""
        before = processes.workers()
        seen = set()
        job(
            [data / "a.mp4", data / "edge.mp4"],
            folder,
            **options,
            progress=lambda *_: seen.update(processes.workers()),
        )
        return len(seen - before)

    assert workers(tmp_path / "a", isolate=False, index_cache=tmp_path / "cache") == 0
    assert len(list((tmp_path / "cache").rglob("*.index"))) == 2
    assert workers(tmp_path / "b", workers=1) == 1
    with pytest.raises(ValueError, match="stream"):
        job(data / "a.mp4", tmp_path / "c", stream=3, isolate=False)


@pytest.mark.parametrize("job", [sureframe.scan, sureframe.prepare])
def test_the_options_for_storage_are_honoured(data, tmp_path, job):
    with Server() as server:
        url = server.add("a.mp4", (data / "a.mp4").read_bytes())

        def counts(**options):
            server.requests = 0
            return job([url], tmp_path, isolate=False, **options).counts

        server.fault = lambda method, number: 503 if number <= 4 else None
        assert counts(retries=0)["unreachable"] == 1
        server.fault = lambda method, number: "stall"
        assert counts(retries=0, timeout=0.1)["unreachable"] == 1
        server.fault = lambda method, number: None
        server.targets.clear()
        assert counts(storage_options={"params": {"mine": "1"}})["ok"] == 1
        assert all(target.endswith("?mine=1") for target in server.targets)


def test_scan_decodes_with_the_backends_given_and_prepare_keeps_a_ledger(data, tmp_path):
    class Recording(Counting):
        calls = 0

        def decode(self, *arguments):
            Recording.calls += 1
            return super().decode(*arguments)

    sureframe.scan(data / "a.mp4", tmp_path / "scan", backends=[Recording()], isolate=False)
    assert Recording.calls
    bad = data / "splits" / "val" / "b.mp4"
    for ledger in (sureframe.Quarantine(None), sureframe.Quarantine(tmp_path / "q")):
        sureframe.prepare(bad, tmp_path / "out", quarantine=ledger, isolate=False)
        assert bad in ledger


FLAG_VALUES = {"shard": "1/2", "engine": "ray", "depth": "full", "on_damage": "reject", "format": "dali"}
FLAG_VALUES |= {"fit": "pad", "hdr": "keep", "index_cache": "off"}


@pytest.mark.parametrize(("name", "needed"), [("scan", "quarantine"), ("prepare", "out")])
def test_each_flag_of_a_command_reaches_its_job(monkeypatch, tmp_path, name, needed):
    class Called(Exception):
        pass

    def job(*_, progress, **options):
        raise Called(options)

    def passed(*flags):
        with pytest.raises(Called) as called:
            command(name, "in.csv", f"--{needed}", tmp_path, *flags)
        return called.value.args[0]

    monkeypatch.setattr(f"sureframe.audit.{name}.job.{name}", job)
    usual = passed()
    # These four concern only what the command prints, and its exit status.
    own = ("source", "sources", needed, "json", "verbose", "strict")
    for flag in typer.main.get_command(app).commands[name].params:
        if flag.name in own:
            continue
        if flag.is_flag:
            words = flag.secondary_opts[:1] if flag.default else flag.opts[:1]
        else:
            words = [flag.opts[0], FLAG_VALUES.get(flag.name, "6")]
        assert passed(*words).get(flag.name) != usual.get(flag.name), flag.name


@pytest.mark.parametrize(
    "flags",
    [
        *([f"--{name}", "x"] for name in ("root", "path", "label", "start", "end", "split")),
        ["--format", "dali"],
        ["--filmstrips", "1"],
        ["--drop", "black"],
        ["--unchecked", "keep"],
        ["--min-duration", "0"],
        ["--min-size", "1"],
        ["--images"],
    ],
)
def test_a_flag_of_report_is_refused_without_the_one_that_it_serves(tmp_path, flags):
    assert "it needs --" in command("report", tmp_path, *flags, expect=2).stderr
