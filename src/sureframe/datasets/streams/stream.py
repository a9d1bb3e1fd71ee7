"""An iterable torch Dataset of clips, over rows that another library streams."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import torch
from torch.utils.data import IterableDataset

from sureframe import arguments
from sureframe.api.decoder import Decoder, reader_of
from sureframe.api.results import Batch
from sureframe.api.tensor_converter import ALL_GROUPS
from sureframe.datasets.dataset import OnError
from sureframe.datasets.item_audio import ItemAudio
from sureframe.datasets.items import Item, Items
from sureframe.datasets.shared_memory import SharedInteger
from sureframe.datasets.streams.stream_rows import RowParser
from sureframe.datasets.streams.stream_source import StreamSource
from sureframe.datasets.transforming import blank_like
from sureframe.manifests.labels import Classes
from sureframe.manifests.rows import ManifestOptions, Wanted
from sureframe.options.keywords import DecoderOptions, takes
from sureframe.reading.user_functions import functions_of
from sureframe.sampling.request import Request, checked
from sureframe.storage.keys.redaction import redact

if TYPE_CHECKING:
    from sureframe.datasets.loader import VideoLoader

_MAX_FAILURES = 0.5
"""Without a VideoLoader nobody chooses a budget, but a wrong option must not skip every row for ever."""


class VideoStream(IterableDataset[Item]):
    """Clips from any iterable of rows, for ``VideoLoader`` or a plain DataLoader. They are decoded ahead, in order.

    Sharding and shuffling are the job of ``rows``, which is iterated in a thread of its own. An item is as a
    ``VideoDataset``'s, and its ``id`` is the row's number in this pass.

    Args:
        rows: A WebDataset pipeline, a streaming Hugging Face dataset, or any iterable of sources, of (source, label)
            pairs or of dicts. If it has ``set_epoch``, that is called. If it has ``state_dict`` and
            ``load_state_dict``, or is a list, a pass can be resumed.
        sampler, root, path, label, start, end, transform, seed, columns: As for a ``VideoDataset``.
        classes: The class names in order of id, or a dict from names to ids. Labels that are names need it.
        on_error: With None or ``"replace"``, a bad row is skipped, and the next takes its place. ``"mask"`` gives it
            ``ok=False``, zero frames and the label -100. ``"raise"`` raises its error.
        **decoder_options: Any option of ``Decoder``.

    Raises:
        ValueError: An argument is not allowed.
        FailureBudgetExceeded: While iterating without a ``VideoLoader``, most rows fail.

    Example:
        >>> rows = ({"video": name, "label": 1} for name in ["video.mp4", "broken.mp4", "video.mp4"])
        >>> with sureframe.VideoStream(rows, 8, crop=112) as stream:
        ...     [item["id"] for item in stream]
        [0, 2]
    """

    @takes(DecoderOptions, ALL_GROUPS)
    def __init__(
        self,
        rows: Iterable[Any],
        sampler: Request,
        *,
        root: str | os.PathLike[str] | None = None,
        path: str | None = None,
        label: str | None = None,
        start: str | None = None,
        end: str | None = None,
        classes: Classes | None = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        seed: int | None = None,
        on_error: OnError | None = None,
        columns: Sequence[str] = (),
        **decoder_options: Unpack[DecoderOptions],
    ) -> None:
        is_iterable = isinstance(rows, Iterable) or hasattr(rows, "__getitem__")
        if not is_iterable or isinstance(rows, str | bytes | Mapping):
            raise ValueError(
                f"a {type(rows).__name__} is not allowed as rows: give an iterable of rows, such as "
                "webdataset.WebDataset(urls) or one split of a Hugging Face dataset. A VideoDataset takes a path"
            )
        for name, column in (("path", path), ("label", label), ("start", start), ("end", end)):
            if column is not None and not (isinstance(column, str) and column):
                raise ValueError(f"{name}={column!r} is not allowed: give one column's name")
        arguments.one_of("on_error", on_error, (None, "mask", "raise", "replace"))
        if transform is not None and not callable(transform):
            raise ValueError(f"transform={transform!r} is not allowed: give a function of the frames")
        self.decoder = Decoder(**decoder_options)
        self.transform = transform
        self.seed = None if seed is None else arguments.integer("seed", seed, 0)
        self.columns = (columns,) if isinstance(columns, str) else tuple(columns)
        taken = ("frames", "ok", "audio", "audio_length", "audio_rate")
        if not all(isinstance(name, str) and name not in taken for name in self.columns):
            raise ValueError(f"columns={columns!r} is not allowed: give names other than {taken}")
        self._sampler = checked(sampler)
        self._on_error = on_error
        self._classes = classes
        settings = self._items.reader.engine.settings
        if on_error == "mask" and settings.framing.size is None:
            self._items.require_fixed_shape()
        folder = None if root is None else os.fsdecode(root)
        self._options = ManifestOptions(folder, path, label, start, end, images=settings.images)
        takes_row = any(function.takes_row for function in functions_of(settings, self._sampler))
        self._wanted = Wanted(self.columns, takes_row, needs_spans=True)
        self._parser()  # It checks the classes.
        self._source = StreamSource(rows)
        self._epoch = SharedInteger()  # So that set_epoch reaches a DataLoader's persistent workers.
        self._epochs_chosen = 0  # A loader watches this count.
        self._own_loader: VideoLoader | None = None

    def __iter__(self) -> Iterator[Item]:
        items = self._items
        target = items.reader.converter.target()
        example = None
        latest: dict[str, Any] = {}
        for batch in self._loader():
            if batch.ok[0]:
                example = _clip_of(batch)
                item = dict(example)
            else:
                item = items.masked_clip(target, example)
            assert batch.labels is not None
            item["label"] = batch.labels.item()
            item["ok"] = bool(batch.ok)
            item["id"] = int(batch.ids)
            item["source"] = redact(str(batch.sources[0]))
            item |= items.audio(None, target)
            if batch.audio is not None and item["ok"]:
                item |= _audio_of(batch, item)
            for name, (value,) in batch.columns.items():
                if value is None:
                    value = blank_like(latest.get(name, ""))  # Default collation takes no None.
                item[name] = value
                latest[name] = value
            yield item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the decoder's workers. Using the stream again starts new ones."""
        self.decoder.close()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, for the random draws and for ``rows``.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: ``epoch`` is not such a number.

        Example:
            >>> sureframe.VideoStream(["video.mp4"], sureframe.Window(8), seed=0).set_epoch(1)
        """
        self._epoch.set(arguments.integer("epoch", epoch, 0))
        self._epochs_chosen += 1
        self._source.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last item that the stream itself yielded. A ``VideoLoader`` has a state of its own."""
        return self._loader().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration of the stream itself carry on from a saved place.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            ValueError: The state is damaged, or of a later version or another kind of stream.

        Example:
            >>> stream = sureframe.VideoStream(["video.mp4"] * 3, 8)
            >>> _ = next(iter(stream))
            >>> stream.load_state_dict(stream.state_dict())
            >>> [item["id"] for item in stream]
            [1, 2]
        """
        self._loader().load_state_dict(state)

    @property
    def _items(self) -> Items:
        return Items(reader_of(self.decoder), self._sampler, self.transform)

    def _parser(self) -> RowParser:
        return RowParser(self._options, self._wanted, self._classes)

    def _loader(self) -> VideoLoader:
        """Items are the rows of batches of one."""
        from sureframe.datasets.loader import VideoLoader

        if self._own_loader is None:
            self._own_loader = VideoLoader(
                self, collate="list", max_failures=_MAX_FAILURES, distributed=False
            )
        return self._own_loader


def _audio_of(batch: Batch, silent: Item) -> Item:
    """The row's own values for the keys that an item without sound has."""
    audio = batch["audio"][0].as_subclass(ItemAudio)
    vars(audio).update(vars(silent["audio"]))
    found = {"audio": audio, "audio_length": batch["audio_lengths"][0]}
    if not found["audio_length"].ndim:
        found["audio_length"] = int(found["audio_length"])
    if "audio_rate" in silent:
        found["audio_rate"] = int(batch["audio_rates"][0])
    return found


def _clip_of(batch: Batch) -> Item:
    item = {name: batch[name][0] for name in ("frames", "mask", "indices", "timestamps", "flipped")}
    item["box"] = batch["boxes"][0]
    if not item["flipped"].ndim:
        item["flipped"] = bool(item["flipped"])
    return item
