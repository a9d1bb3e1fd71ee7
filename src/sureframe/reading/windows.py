"""Streams a video in blocks of frames, each holding several overlapping windows. Each block is a read of one plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.media.decode.plan import replace_lost
from sureframe.media.index.frame_index import LOST, FrameIndex
from sureframe.media.picture.output import OutputSpec
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, VideoHandle
from sureframe.reading.sample import Sample
from sureframe.reading.user_functions import with_choice
from sureframe.reading.window_audio import WindowAudio
from sureframe.reading.window_buffer import WindowBuffer
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.sliding import Places, Sliding
from sureframe.sampling.slots import SamplingContext, Short, Slots
from sureframe.sampling.timeline import Ints
from sureframe.sampling.window import Window
from sureframe.storage.sources import SourceLike
from sureframe.worker.protocol.frame_buffer import FrameBuffer
from sureframe.worker.protocol.messages import NeedsChoice, Plan, Selection, WindowBlock
from sureframe.worker.selection import geometry, most_slots, output_for

_NO_SLOTS = Slots(np.zeros(0, np.int64), np.zeros(0, np.bool_))


def window_blocks(
    engine: Engine,
    source: SourceLike,
    sliding: Sliding,
    group: int,
    options: CallOptions,
    memory: FrameBuffer,
) -> Iterator[Sample]:
    """In a block, windows start ``sliding.pitch`` slots apart.

    Every block but the last holds a multiple of ``group`` windows. With ``options.frames_on_gpu``, a block's pixels
    are in ``memory`` or on the GPU, and lack the frames that the block before ended with.

    The stream has a CPU worker to itself, since it lasts as long as the caller's loop. It holds a device's session
    only while a block is decoded.
    """
    engine.require_backend(options.gpu)
    with (
        engine.runtime.scheduler.dedicated_worker(engine.settings.cpu_claim()) as worker,
        engine.open(source, replace(options, worker=worker)) as video,
    ):
        index = engine.run(video.build_index())
        places = _places(sliding, index)
        context = video.context
        info = geometry(context.options, index)
        output = _output(video, sliding.length)
        buffer = WindowBuffer(
            output,
            info,
            places,
            group,
            most_frames=most_slots(context.options, info, output),
            item_size=context.options.item_size,
            new_frames_only=memory if options.frames_on_gpu else None,
        )
        with closing(buffer):
            yield from _blocks(engine, buffer, video, output, places, group)


def _places(sliding: Sliding, index: FrameIndex) -> Places:
    places = Places(sliding, index.timeline)
    if not places.count and not index.info.truncated:
        raise IndexError(f"start={sliding.start} is past the end of the video, at {index.info.duration:g} s")
    return places


def _output(video: VideoHandle, length: int) -> OutputSpec:
    """One size and one random crop serve the whole stream."""
    context = video.context
    info = geometry(context.options, video.index)
    sampler = Window(length)
    selection = Selection(sampler, (), context.fresh_entropy(), None, None)
    selection = with_choice(
        context.settings, SampleRequest(sampler), selection, info, NeedsChoice(info, info)
    )
    return output_for(context.options, info, length, selection)


def _blocks(
    engine: Engine, buffer: WindowBuffer, video: VideoHandle, output: OutputSpec, places: Places, group: int
) -> Iterator[Sample]:
    options = video.context.options
    sliding = places.sliding
    overlap = sliding.length - sliding.pitch
    audio = WindowAudio(options, has_track=video.index.info.has_audio)
    done = 0
    frames_given = 0
    before = _NO_SLOTS
    while done < places.windows:
        index = video.index
        count = _block_length(buffer, video, output, places, done, group)
        count = min(count, audio.most_windows(places, group))
        windows = range(done, min(places.windows, done + count))
        kept = overlap if done else 0
        all_places = places.of_windows(windows)
        slots = replace_lost(index, _slots_at(places, all_places, index, options.short))
        if kept:
            # Their pixels are copied from the block before, whatever the index has said of them since.
            slots.indices[:kept] = before.indices[-kept:]
            slots.mask[:kept] &= before.mask[-kept:]

        new = len(all_places) - kept
        array = buffer.start_block(kept, new)
        plan = Plan(slots.indices[kept:], slots.mask[kept:], output, array, None, is_random=False)
        plan = audio.add_to(plan, places, windows)
        streamed = _frames_to_stream(places, all_places[kept:], index)
        sample = engine.run(video.decode(plan, buffer, WindowBlock(streamed, sliding)))
        if sample is None:
            surer = engine.run(video.build_index())
            if not np.array_equal(surer.packet_of[:frames_given], index.packet_of[:frames_given]):
                # The file itself can still be read, so it is not blamed.
                raise UnsatisfiableRequest(
                    Reason.DAMAGED, "decoding showed that the windows so far were numbered wrongly"
                )
            places = _places(sliding, surer)
            continue

        done = windows.stop
        frames_given = int(places.frames_at(all_places[-1:])[0]) + 1
        # The caller may write to what it is given.
        before = Slots(slots.indices.copy(), slots.mask.copy())
        yield replace(
            audio.divide(sample, plan, places, windows),
            pixels=buffer.finish_block(sample.pixels, new),
            indices=slots.indices,
            timestamps=index.timeline.seconds(slots.indices),
            mask=slots.mask,
        )


def _slots_at(places: Places, wanted: Ints, index: FrameIndex, short: Short) -> Slots:
    """Only the last window can reach past the end, and it is padded as any clip is."""
    frames = places.frames_at(wanted)
    is_present = wanted < places.count
    last = slice(-places.sliding.length, None)
    padded = SamplingContext(index.timeline, short).fill(frames[last], is_present[last], int(frames[-1]))
    frames[last] = padded.indices
    return Slots(frames, is_present)


def _frames_to_stream(places: Places, new_places: Ints, index: FrameIndex) -> Ints:
    frames = np.unique(places.frames_at(new_places[new_places < places.count]))
    streamed: Ints = frames[index.state[frames] != LOST]
    return streamed


def _block_length(
    buffer: WindowBuffer, video: VideoHandle, output: OutputSpec, places: Places, done: int, group: int
) -> int:
    """How many windows the next block takes, unless the video ends first."""
    first_window = places.frames_at(places.of_windows(range(done, done + 1)))
    if not video.has_device(output, first_window[-1:].tolist()):
        return buffer.most_windows()

    # On a device the next block starts at a keyframe, so this one ends just past one.
    most = buffer.most_windows_on_device()
    if done + most >= places.windows:
        return most
    sliding = places.sliding
    counts = np.arange(group, most + 1, group)
    following = (done + counts - 1) * sliding.step + max(sliding.length, sliding.step)
    gops = video.index.entry_of[places.frames_at(following)]
    if gops[0] == gops[-1]:
        return most
    return int(counts[np.argmax(gops == gops[-1])])
