"""Programs and machines that are set up in unusual ways don't stop the run."""

import builtins
import copy
import errno
import io
import logging
import os
import tarfile

import pytest
import structlog
from torch.utils.data import DataLoader

import sureframe

from truth import BROKEN, GOOD, numbers, on_loopback, python, run, write

H264 = GOOD / "h264.mp4"


def test_structlog_may_pass_fields_to_the_standard_logger(caplog):
    structlog.configure(
        [structlog.stdlib.render_to_log_kwargs], logger_factory=structlog.stdlib.LoggerFactory()
    )
    try:
        with caplog.at_level(logging.WARNING), pytest.raises(sureframe.VideoError):
            sureframe.probe(b"")
    finally:
        structlog.reset_defaults()
    assert [(record.msg, record.detail) for record in caplog.records] == [
        ("quarantined", "the file is empty (0 bytes)")
    ]


def test_members_of_a_streamed_tar_are_sources():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for path in (H264, BROKEN / "zeros.mp4", GOOD / "hevc.mp4", H264):
            tar.add(path, path.name)
    cut = io.BytesIO(data.getvalue().rstrip(b"\0")[:-2000])
    with tarfile.open(fileobj=cut, mode="r|") as tar, sureframe.Decoder(crop=8) as decoder:
        batch = decoder.sample_batch((tar.extractfile(tar.next()) for _ in range(4)), 1)
    assert [error and error.reason for error in batch.errors] == [None, "not_video", None, "unreachable"]


def test_a_dataset_needs_neither_dev_shm_nor_stdin_and_stdout():
    code = """
        import os, sureframe
        from truth import GOOD, numbers
        os.close(0), os.close(1)
        print(numbers(sureframe.VideoDataset([GOOD / "h264.mp4"], [7], size=(72, 128))[0]["frames"]), file=sys.stderr)
    """
    read_only = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro none /dev/shm && exec "$@"', "sh"]
    assert run(on_loopback([*read_only, *python(code)])).stderr.splitlines()[-1] == "[7]"


def test_a_copy_of_a_dataset_has_an_epoch_of_its_own():
    with sureframe.VideoDataset(
        [H264], sureframe.Window(2), size=(72, 128), seed=0, isolate=False
    ) as dataset:
        dataset.set_epoch(3)
        other, third = copy.deepcopy(dataset), numbers(dataset[0]["frames"])
        dataset.set_epoch(4)
        assert numbers(dataset[0]["frames"]) != third == numbers(other[0]["frames"])


def test_a_null_path_fails_its_row_alone():
    found = sureframe.FrameSampler(1, size=(8, 8))({"path": [None, str(H264), float("nan")]})
    assert found["reason"].tolist() == ["missing", "", "missing"]


@pytest.mark.parametrize("options", [{}, {"crop": 224}])
def test_a_request_that_is_too_large_fails_its_rows(options):
    with sureframe.Decoder(**options) as decoder:
        assert [error.reason for error in decoder.sample_batch([H264], 10**9).errors] == ["too_large"]


def test_an_error_keeps_its_type_and_fields_across_a_dataloader(tmp_path):
    path = write(tmp_path / "it's [a]: b.mp4", b"")
    with pytest.raises(sureframe.VideoError) as caught:
        list(DataLoader(sureframe.VideoDataset([path], 1, on_error="raise", isolate=False), num_workers=1))
    assert (caught.value.reason, caught.value.source) == ("empty", str(path))


def test_a_mount_that_cant_append_loses_no_verdict(tmp_path, monkeypatch, events):
    for number in range(4):
        write(tmp_path / "data" / f"{number}.mp4", b"<html>")
    real = open

    def as_mountpoint(path, mode="r", *args, **options):
        if str(path).startswith(str(tmp_path / "q")) and "r" not in mode and os.path.exists(path):
            raise OSError(errno.EPERM, "Operation not permitted")
        return real(path, mode, *args, **options)

    monkeypatch.setattr(builtins, "open", as_mountpoint)
    assert sureframe.scan(tmp_path / "data", tmp_path / "q").counts["quarantined"] == 4
    assert (len(sureframe.Quarantine(tmp_path / "q").entries()), events("ledger_unwritable")) == (4, [])
    assert sureframe.scan(tmp_path / "data", tmp_path / "q").examined == 0
