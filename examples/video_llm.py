"""Hand a clip to a Hugging Face video processor, so that a video LLM is told true times.

python examples/video_llm.py VIDEO
"""

import sys

from transformers import Qwen3VLVideoProcessor

import sureframe

CLOCK = 1000


def video_metadata(clip):
    """transformers takes a frame's time to be index / fps, which is wrong when the rate varies.

    Such a video is described as if it had a frame for each millisecond.
    """
    info = clip.info
    metadata = {"width": info.width, "height": info.height, "duration": info.duration}
    if info.variable_rate:
        ticks = (clip.timestamps * CLOCK).round().long().tolist()
        return metadata | {
            "fps": CLOCK,
            "total_num_frames": round(info.duration * CLOCK),
            "frames_indices": ticks,
        }
    return metadata | {
        "fps": info.fps,
        "total_num_frames": info.num_frames,
        "frames_indices": clip.indices.tolist(),
    }


def two_a_second(info):
    """An even count from 4 to 768, as Qwen's own sampler takes."""
    return sureframe.Uniform(min(768, max(4, 2 * int(info.duration))), by="time")


def main(video):
    clip = sureframe.sample(video, two_a_second)
    # With a model, use AutoProcessor.from_pretrained(...) and give it the same arguments and your text.
    inputs = Qwen3VLVideoProcessor()(
        videos=[clip.frames],
        video_metadata=[video_metadata(clip)],
        do_sample_frames=False,  # Otherwise it samples again, from frames that are already a sample.
        input_data_format="channels_first",
        return_metadata=True,
    )
    print("frames:", *clip.indices.tolist())
    print("seconds:", *(f"{time:.3f}" for time in inputs["video_metadata"][0].timestamps))


if __name__ == "__main__":
    main(*sys.argv[1:])
