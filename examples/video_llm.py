"""A ragged batch with sound, through a Hugging Face video processor that is told true times.

python examples/video_llm.py VIDEO...
"""

import json
import sys

from transformers import Qwen3VLVideoProcessor

import sureframe


def main(*videos):
    dataset = sureframe.VideoDataset(
        videos,
        sureframe.AtFps(2, max_frames=768, pad=False, overflow="spread", min_frames=4, multiple=2),
        size=sureframe.PixelBudget(768 * 32 * 32, multiple=32),
        interpolation="bicubic",
        audio=16000,
    )
    # With a model, use AutoProcessor.from_pretrained(...), and give it the same arguments, your text and the sound.
    processor = Qwen3VLVideoProcessor()
    with sureframe.VideoLoader(dataset, batch_size=4, collate="list", max_failures=1) as loader:
        for batch in loader:
            rows = batch.ok.nonzero().flatten().tolist()
            inputs = rows and processor(
                videos=[batch.frames[row] for row in rows],
                video_metadata=[batch.video_metadata(row) for row in rows],
                do_sample_frames=False,  # The frames are already a sample, of the right size.
                do_resize=False,
                input_data_format="channels_first",
                return_metadata=True,
            )
            for place, row in enumerate(rows):
                seconds = [round(time, 3) for time in inputs["video_metadata"][place].timestamps]
                grid, sound = inputs["video_grid_thw"][place].tolist(), batch.audio[row].shape[1] / 16000
                print(
                    json.dumps(
                        {
                            "frames": batch.indices[row].tolist(),
                            "seconds": seconds,
                            "grid": grid,
                            "sound": sound,
                        }
                    )
                )
            for error in filter(None, batch.errors):
                print(json.dumps({"source": error.source, "error": error.reason}))


if __name__ == "__main__":
    main(*sys.argv[1:])
