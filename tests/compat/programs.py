"""Programs that are written for decord and torchcodec. sides.py runs them."""

import dataclasses
import io
from pathlib import Path

import fsspec
import numpy as np
import torch

GOOD = Path(__file__).parents[2] / "fixtures" / "videos" / "good"
BROKEN = GOOD.parent / "broken"
H264 = str(GOOD / "h264.mp4")

# Both libraries number these files' frames rightly.
PLAIN = [
    "h264.mp4",
    "h264_444.mp4",
    "h264_anamorphic.mp4",
    "h264_bt709_full_range.mp4",
    "h264_late_start.mp4",
    "h264_rotated_90.mov",
    "h264_rotated_180.mov",
    "mjpeg.avi",
    "mpeg4.avi",
    "vp9.webm",
]
# For these, swscale interpolates chroma.
INTERPOLATED = ["h264_10_bit.mkv", "hevc_hdr.mp4", "vp9_odd_size.webm"]
UNREADABLE = [BROKEN / "absent.mp4", BROKEN / "web_page.mp4", BROKEN / "empty.mp4", BROKEN / "audio_only.mp4"]

PROGRAMS = {}


def program(*cases):
    def register(function):
        for case in cases or [None]:
            if case is None:
                PROGRAMS[function.__name__] = function, ()
            else:
                PROGRAMS[f"{function.__name__}[{case}]"] = function, (str(GOOD / case),)
        return function

    return register


def plain(value):
    """The value and its type, in a form that needs neither library."""
    kind = type(value).__name__
    if hasattr(value, "asnumpy"):
        return kind, value.shape, value.dtype, repr(value.ctx), value.asnumpy()
    if isinstance(value, torch.Tensor):
        return kind, value.numpy()
    if dataclasses.is_dataclass(value):
        return kind, plain(list(value.__dict__.values()))
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value


def errors(*calls):
    """The kind of each call's exception."""
    kinds = []
    for call in calls:
        try:
            call()
        except Exception as error:
            public = (
                kind
                for kind in type(error).__mro__
                if kind.__module__ == "builtins" or "DECORD" in kind.__name__
            )
            kinds.append(next(public).__name__)
        else:
            kinds.append(None)
    return kinds


# decord


@program(*PLAIN)
def decord_reads(path):
    import decord

    reader = decord.VideoReader(path, ctx=decord.cpu(0))
    return {
        "len": len(reader),
        "fps": reader.get_avg_fps(),
        "keyframes": reader.get_key_indices(),
        "times": [reader.get_frame_timestamp(key) for key in (3, [0, 5, -1])],
        "batch": reader.get_batch([7, 0, 7, -1]),
        "frame": reader[4],
    }


@program(*PLAIN, *INTERPOLATED)
def decord_scales(path):
    import decord

    sizes = ({"width": 100, "height": 60}, {"height": 200})
    # At an unchanged height, decord's old swscale takes chroma from other rows. So only the shape is the same.
    return [decord.VideoReader(path, **size)[1] for size in sizes], decord.VideoReader(path, width=96)[
        1
    ].shape


@program()
def decord_moves():
    import decord

    reader = decord.VideoReader(H264, width=64, height=48)
    found = [reader.next(), reader.next(), reader[np.int64(17)], reader.next(), reader[2:30:9]]
    reader.seek_accurate(23)
    found.append(reader.next())
    reader.skip_frames(5)
    found.append(reader.next())
    found += [
        reader.get_batch(indices) for indices in (np.array([5, 7]), range(3), torch.tensor([8, 2]).numpy())
    ]
    reader.seek(0)
    return [*found, reader.next(), list(reader)]


@program()
def decord_bridges():
    import decord

    reader = decord.VideoReader(H264)
    decord.bridge.set_bridge("torch")
    found = [reader[0], reader.get_batch([1, 2]), reader.next()]
    decord.bridge.set_bridge("native")
    with decord.bridge.use_torch():
        found.append(reader[4])
    return [*found, reader[5], torch.utils.dlpack.from_dlpack(reader[6].to_dlpack())]


@program()
def decord_raises():
    import decord

    reader = decord.VideoReader(H264)
    return errors(
        lambda: reader[40],
        lambda: reader[-41],
        lambda: reader.get_batch([0, 40]),
        lambda: reader.get_frame_timestamp([40]),
        lambda: reader.seek(40),
        lambda: reader.seek_accurate(-1),
        lambda: reader.skip_frames(0),
        lambda: (reader[39], reader.next()),
        lambda: decord.VideoReader(H264, ctx="cpu"),
        lambda: decord.VideoReader(H264, ctx=decord.gpu(63)),
        lambda: decord.bridge.set_bridge("numpy"),
        *(lambda path=path: decord.VideoReader(str(path)) for path in UNREADABLE),
    )


@program()
def decord_as_mmaction2_calls_it():
    """It reads from bytes in memory. Its efficient mode takes whichever keyframe a seek leads to."""
    import decord

    reader = decord.VideoReader(io.BytesIO(Path(H264).read_bytes()), num_threads=1)
    found = [len(reader), reader.get_avg_fps(), reader.get_batch(np.array([4, 12, 20], np.int32))]
    for wanted in ([0, 4, 12, 13, 27, 39], [35, 20, 5, 6, 18]):
        reader.seek(0)
        for number in np.array(wanted, np.int32):
            reader.seek(number)
            found.append(reader.next())
    with open(H264, "rb") as file:
        reader = decord.VideoReader(file)
    return [*found, reader[33]]


# torchcodec


@program(*PLAIN, *INTERPOLATED, "av1.mp4", "h264_edit_list.mp4", "animation.gif")
def torchcodec_reads(path):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path)
    metadata = decoder.metadata
    names = [field.name for field in dataclasses.fields(metadata)]
    begin = metadata.begin_stream_seconds
    return {
        "metadata": {name: getattr(metadata, name) for name in names},
        "len": len(decoder),
        "frames": decoder.get_frames_at([7, 0, 7, -1]),
        "played": decoder.get_frames_played_at([begin + 0.21, begin, begin + 0.2]),
    }


@program("h264.mp4", "h264_late_start.mp4")
def torchcodec_getters(path):
    from torchcodec.decoders import VideoDecoder

    found = []
    for order in ("NCHW", "NHWC"):
        decoder = VideoDecoder(Path(path), dimension_order=order, device="cpu")
        begin = decoder.metadata.begin_stream_seconds
        batch = decoder.get_frames_in_range(3, 100, 12)
        found += [
            decoder[-2],
            decoder[np.int64(1)].stride(),
            decoder[4:20:7],
            decoder[4:4],
            decoder.get_frame_at(-1),
            list(decoder.get_frame_played_at(begin + 0.5)),
            decoder.get_frames_at(torch.tensor([6, 2])),
            decoder.get_frames_played_at(torch.tensor([begin + 0.3], dtype=torch.float64)),
            decoder.get_frames_played_in_range(begin + 0.1, begin + 0.2),
            decoder.get_frames_played_in_range(begin + 0.12, begin + 0.12),
            decoder.get_frames_played_in_range(begin + 0.1, begin + 1.0, fps=3),
            decoder.get_all_frames(fps=2),
            [batch, batch.data.stride(), len(batch), batch[1], batch[1:], list(batch)],
        ]
    return found


@program()
def torchcodec_times_at_boundaries():
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(GOOD / "h264_variable_rate.mp4")
    starts = decoder.get_all_frames().pts_seconds
    return [decoder.get_frames_played_at(times).pts_seconds for times in (starts, starts[1:] - 1e-6)]


@program()
def torchcodec_sources():
    from torchcodec.decoders import VideoDecoder

    data = Path(H264).read_bytes()
    with open(H264, "rb") as file:
        sources = (data, torch.frombuffer(bytearray(data), dtype=torch.uint8), io.BytesIO(data), file)
        found = [VideoDecoder(source)[7] for source in (*sources, f"file://{H264}")]
    decoders = [VideoDecoder(GOOD / "h264_two_streams.mp4", stream_index=stream) for stream in (None, 0, 1)]
    return [found, [(decoder.stream_index, len(decoder), decoder[1]) for decoder in decoders]]


@program()
def torchcodec_transforms_and_samplers():
    from torchcodec import samplers, transforms
    from torchcodec.decoders import VideoDecoder

    torch.manual_seed(0)
    steps = ([transforms.CenterCrop((64, 96))], [transforms.RandomCrop((64, 96))])
    decoder = VideoDecoder(H264, transforms=steps[0])
    resized = VideoDecoder(H264, transforms=[transforms.Resize((72, 96))])[3]
    return [
        [VideoDecoder(H264, transforms=one)[3] for one in steps],
        # Single pixels of a resized frame can be a few levels apart.
        torch.nn.functional.avg_pool2d(resized.float(), 4).round().to(torch.uint8),
        samplers.clips_at_regular_indices(decoder, num_clips=3, num_frames_per_clip=2),
        samplers.clips_at_random_indices(
            decoder, num_clips=2, num_frames_per_clip=3, num_indices_between_frames=4
        ),
        samplers.clips_at_regular_timestamps(
            decoder, seconds_between_clip_starts=0.51, num_frames_per_clip=2, seconds_between_frames=0.13
        ),
        samplers.clips_at_random_timestamps(decoder, num_clips=2, num_frames_per_clip=2),
        samplers.clips_at_regular_indices(
            decoder, num_frames_per_clip=5, sampling_range_start=38, sampling_range_end=39, policy="wrap"
        ),
    ]


@program()
def torchcodec_raises():
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(H264)
    return errors(
        lambda: decoder[40],
        lambda: decoder[-41],
        lambda: decoder[[1]],
        lambda: decoder[::-1],
        lambda: decoder.get_frame_at(40),
        lambda: decoder.get_frames_at([0, 40]),
        lambda: decoder.get_frame_played_at(1.6),
        lambda: decoder.get_frames_played_at([-0.1]),
        lambda: decoder.get_frames_played_at([1.6]),
        lambda: decoder.get_frames_played_in_range(1, 0.5),
        lambda: decoder.get_frames_played_in_range(0, 2),
        lambda: decoder.get_frames_played_in_range(0, 1, fps=0),
        lambda: VideoDecoder(3),
        lambda: VideoDecoder(H264, dimension_order="CHW"),
        lambda: VideoDecoder(H264, seek_mode="quick"),
        lambda: VideoDecoder(H264, stream_index=5),
        lambda: VideoDecoder(H264, device="cuda:63"),
        lambda: VideoDecoder(b"<html>"),
        *(lambda path=path: VideoDecoder(path) for path in UNREADABLE),
    )


@program("av1.mp4", "h264.mp4")
def torchcodec_as_lerobot_calls_it(path):
    """It keeps a decoder on an fsspec file, turns times into numbers by the rate, and checks the frames' times."""
    from torchcodec.decoders import VideoDecoder

    with fsspec.open(path) as file:
        decoder = VideoDecoder(file, seek_mode="approximate")
        rate = decoder.metadata.average_fps
        rows = ([0.4, 0.44], [0.0, 0.0], [0.88, 0.2])
        return [decoder.get_frames_at(indices=[round(time * rate) for time in row]) for row in rows]


# Libraries that are built on them


@program()
def qwen_vl_utils_reads():
    from qwen_vl_utils import process_vision_info, vision_process

    video = {"type": "video", "video": H264, "nframes": 4, "video_start": 0.2}
    found = []
    for forced in (None, "decord"):
        vision_process.FORCE_QWENVL_VIDEO_READER = forced
        vision_process.get_video_reader_backend.cache_clear()
        messages = [{"role": "user", "content": [video]}]
        _, [(frames, metadata)] = process_vision_info(messages, return_video_metadata=True)
        found.append((frames.round().to(torch.uint8), metadata))
    return found


@program()
def transformers_reads():
    from transformers import VideoLlavaVideoProcessor
    from transformers.video_utils import load_video

    loaded = [load_video(H264, num_frames=4, backend=backend) for backend in ("decord", "torchcodec")]
    processor = VideoLlavaVideoProcessor(do_rescale=False, do_normalize=False)
    processed = processor(videos=H264, do_sample_frames=True, num_frames=3, return_metadata=True)
    return [loaded, processed["pixel_values_videos"], processed["video_metadata"]]
