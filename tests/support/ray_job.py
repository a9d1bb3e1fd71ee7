"""Run by test_ray.py in a network namespace. It writes what happened as JSON."""

import json
import os
import sys
import threading
from pathlib import Path

import psutil
import ray

import sureframe
from sureframe.backends import PyAV

from truth import GOOD, eventually, shown

folder = Path(sys.argv[1])
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=200 << 20, _node_ip_address="127.0.0.1")
results = {}


def busy_ray_worker():
    """A Ray process that has the template of our decoding workers as a child."""
    for process in psutil.Process().children(recursive=True):
        try:
            if "sureframe.worker.start" in " ".join(process.cmdline()):
                return process.parent()
        except psutil.Error:
            continue
    return None


def kill_one():
    victim = eventually(busy_ray_worker)
    results["killed"] = victim.pid != psutil.Process().pid
    victim.kill()


killer = threading.Thread(target=kill_one)
killer.start()
results["scan"] = vars(sureframe.scan(folder / "data", folder / "ray_scan", engine="ray"))
killer.join()


class Fatal(PyAV):
    """Ends the Ray worker that decodes a video of two frames."""

    name = "fatal"

    def decode(self, video, runs, gpu):
        if video.index.info.num_frames == 2:
            os._exit(1)
        return super().decode(video, runs, gpu)


results["fatal"] = vars(
    sureframe.scan(
        [GOOD / "vp9_two_frames.webm", GOOD / "vp9.webm"],
        folder / "fatal_scan",
        engine="ray",
        workers=1,
        backends=[Fatal()],
        isolate=False,
    )
)
results["prepare"] = vars(
    sureframe.prepare(folder / "data" / "cat", folder / "ray_out", size=32, engine="ray")
)
paths = ray.data.from_items([{"path": str(path)} for path in sorted((folder / "data" / "cat").iterdir())[:4]])
rows = paths.map_batches(sureframe.FrameSampler([0, 19], size=(48, 64)), batch_size=2).take_all()
results["sampled"] = {
    Path(row["path"]).stem: shown(row["frames"]) if row["ok"] else row["reason"] for row in rows
}
(folder / "results.json").write_text(json.dumps(results))
ray.shutdown()
