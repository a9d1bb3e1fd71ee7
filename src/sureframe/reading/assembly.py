"""The one place where a result is put together, with the warnings that its read has met."""

from __future__ import annotations

from sureframe.events import emit
from sureframe.media.index.summary import IndexSummary
from sureframe.reading.sample import Sample
from sureframe.routing.breaker import Attempt
from sureframe.worker.protocol.messages import Frames


class Assembler:
    """Serves one source. Each kind of warning is logged once."""

    warnings: tuple[str, ...] = ()
    """Those that go with every sample of the source."""
    _logged: tuple[str, ...] = ()

    def __init__(self, name: str) -> None:
        self._name = name

    def warn(self, event: str, message: str) -> None:
        if message and message not in self.warnings:
            self.warnings += (message,)
            self._log(event, message)

    def sample(
        self, frames: Frames, summary: IndexSummary, backend: str, attempts: tuple[Attempt, ...]
    ) -> Sample:
        assert frames.pixels is not None
        sample = Sample(
            frames.pixels,
            frames.indices,
            frames.timestamps,
            frames.mask,
            summary.info,
            backend,
            attempts,
            self.warnings,
            frames.on_gpu,
            self._name,
            frames.resize,
        )
        audio = frames.audio
        if audio is not None:
            sample.audio = audio.samples
            sample.audio_rate = audio.rate
            sample.audio_warning = audio.warning
            sample.view_audio_lengths = audio.lengths
            if audio.warning:  # It concerns this span alone.
                sample.warnings += (audio.warning,)
                self._log(audio.event, audio.warning)
        if summary.damage:
            sample.warnings += (summary.damage,)
        return sample

    def _log(self, event: str, message: str) -> None:
        if event not in self._logged:
            self._logged += (event,)
            emit("warning", event, source=self._name, message=message)
