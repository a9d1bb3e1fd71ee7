"""Runs the programs on the real libraries, and again after install(). Each side pickles its results into a folder.

A side has a process of its own, since other libraries remember what they found at import.
"""

import ctypes
import multiprocessing
import pickle
import sys
from pathlib import Path

FFMPEG = Path(__file__).parents[2] / ".venv-ffmpeg" / "lib"


def run(folder, side):
    import programs

    if side == "stand_in":
        import sureframe

        sureframe.compat.install("decord", "torchcodec")
    import torchcodec

    results = {"module": torchcodec.__name__, "ffmpeg": torchcodec.ffmpeg_major_version}
    if results["ffmpeg"] is not None:
        for name, (function, arguments) in programs.PROGRAMS.items():
            try:
                results[name] = programs.plain(function(*arguments))
            except Exception as error:
                results[name] = RuntimeError(f"{side}: {error!r}")
    Path(folder, side).write_bytes(pickle.dumps(results))


def main(folder):
    # torchcodec finds these once they are loaded. They come before torch, which would load an older libstdc++.
    for name in ("avutil", "swresample", "swscale", "avcodec", "avformat", "avfilter", "avdevice"):
        for path in FFMPEG.glob(f"lib{name}.so"):
            ctypes.CDLL(path)
    import torch
    import torchvision  # noqa: F401 (both sides need it, and it is slow to import)

    torch.set_num_threads(1)
    for side in ("real", "stand_in"):
        process = multiprocessing.get_context("fork").Process(target=run, args=(folder, side))
        process.start()
        process.join()
        assert process.exitcode == 0, side


if __name__ == "__main__":
    main(sys.argv[1])
