"""Builds shards, and lists a dataset's rows with no decoding."""

import io
import tarfile

import sureframe
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import resolve


def tar_bytes(members, mode="w", format=tarfile.GNU_FORMAT):
    """``members`` are pairs of a name and bytes, so that a name may come twice."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode, format=format) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def with_size(data, name, size):
    """The tar with another size in that member's header, under a right checksum."""
    at = data.index(name.encode() + b"\0")
    member = tarfile.TarInfo(name)
    member.size = size
    return data[:at] + member.tobuf(tarfile.GNU_FORMAT) + data[at + 512 :]


def dataset_of(source, **options):
    return sureframe.VideoDataset(source, 1, crop=8, isolate=False, **options)


def served(dataset):
    """For each row, the bytes of its video, its label and its columns, or else the reason why it fails."""
    rows = dataset._packed_rows
    found = []
    for row in range(len(rows)):
        try:
            source = resolve(rows.source(row), RetryPolicy(retries=0))
            data = source.fetch(0, source.version().size)
            found.append((data, int(rows.labels[row]), *rows.values(row, {}).values()))
        except sureframe.StorageError as error:
            found.append(str(error.reason))
    return found
