"""The dataset of which tests/stored holds each release's records, and the program that writes those.

To add a release, run this file on that release's code:

    python tests/support/stored_data.py tests/stored/VERSION
"""

import io
import json
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import fsspec

sys.path.append(str(Path(__file__).parents[2] / "fixtures"))

import sureframe

from truth import BROKEN, DEGRADED, GOOD, cli, write

DATASET = {
    "cat/sound.mp4": GOOD / "h264.mp4",
    "cat/page.mp4": BROKEN / "web_page.mp4",
    "dog/sound.webm": GOOD / "vp9.webm",
    "dog/cut.mp4": DEGRADED / "cut_off_h264.mp4",
}
INDEXED = [GOOD / "h264_open_gop.mp4", GOOD / "h264_raw.h264", DEGRADED / "lost_frame.mp4"]
URLS = {
    "served://host/good.mp4?token=1": GOOD / "h264.mp4",
    "served://host/page.mp4?token=1": BROKEN / "web_page.mp4",
}
"""Release 0.2.0 left their tokens out of their keys."""
LARGE_LEDGER_LINES = 2000
"""The fewest that get an index."""


class Served(fsspec.AbstractFileSystem):
    """Has the same URLs and ETags on every machine. Any other token gives another video."""

    protocol = "served"

    def info(self, path, **_):
        data = self._open(path).read()
        return {"name": path, "type": "file", "size": len(data), "ETag": f'"{zlib.crc32(data)}"'}

    def _open(self, path, mode="rb", **_):
        return io.BytesIO(URLS.get(f"served://{path}", GOOD / "hevc.mp4").read_bytes())


fsspec.register_implementation("served", Served, clobber=True)


def write_dataset(folder):
    for name, source in DATASET.items():
        write(folder / "in" / name, source)
    return folder / "in"


def write_url_list(folder, urls=URLS):
    return write(folder / "urls.csv", "\n".join(["path", *urls]).encode())


def record(target, scratch):
    for path in INDEXED:
        sureframe.probe(path.read_bytes(), index_cache=target / "index")
    with sureframe.Decoder(size=(8, 8), frame_cache=target / "frames", index_cache=False) as decoder:
        decoder.sample(INDEXED[0].read_bytes(), [3, 25])

    data = write_dataset(scratch)
    sureframe.scan(data, target / "quarantine", index_cache=False)
    options = {"quarantine": target / "quarantine", "crop": 8, "on_damage": "reject", "index_cache": False}
    with sureframe.Decoder(**options) as decoder:
        decoder.sample_batch([b"<html>", b"", INDEXED[2].read_bytes(), data / "absent.mp4"], 1)
        decoder.quarantine.release(b"")
    urls = write_url_list(scratch)
    sureframe.scan(urls, target / "quarantine_of_urls", index_cache=False)
    sureframe.prepare(data, scratch / "prepared", size=32, fps=10, index_cache=False)
    sureframe.prepare(urls, scratch / "prepared_urls", size=32, fps=10, index_cache=False)
    cli("sample", data / "cat", "--out", scratch / "sampled", "--index-cache", "off")
    for name in ("prepared", "prepared_urls", "sampled"):
        shutil.copytree(scratch / name / ".sureframe", target / name)
    for path in target.rglob("*.jsonl"):
        path.write_text(path.read_text().replace(str(scratch), "/data"))

    large = scratch / "large"
    lines = (
        json.dumps({"version": 1, "source": f"/{number}", "status": "quarantined", "time": 1}) + "\n"
        for number in range(LARGE_LEDGER_LINES)
    )
    write(large / "ledger-1.jsonl", "".join(lines).encode())
    sureframe.Quarantine(large).entries()
    shutil.make_archive(target / "large_ledger", "xztar", large)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(sys.argv[1]), Path(folder))
