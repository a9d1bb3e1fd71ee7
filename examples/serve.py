"""Serve uploads to a Hugging Face video processor. A bad, slow or abandoned upload harms no other.

python examples/serve.py [PORT]
curl --data-binary @video.mp4 'http://127.0.0.1:8080/?tokens=256'
"""

import asyncio
import sys

from aiohttp import web
from transformers import Qwen3VLVideoProcessor

import sureframe

SAMPLER = sureframe.AtFps(2, max_frames=64, pad=False, overflow="spread", min_frames=4, multiple=2)
PATCH = 32


def make_app(decoder, deadline=10, most_requests=32):
    processor = Qwen3VLVideoProcessor()
    places = asyncio.Semaphore(most_requests)

    def answer(clip):
        """A model would take these inputs."""
        inputs = processor(
            videos=[clip.frames],
            video_metadata=[clip.video_metadata()],
            do_sample_frames=False,  # The frames are already a sample, of the right size.
            do_resize=False,
            input_data_format="channels_first",
            return_metadata=True,
        )
        return {
            "seconds": inputs["video_metadata"][0].timestamps,
            "grid": inputs["video_grid_thw"][0].tolist(),
            "warnings": clip.warnings,
        }

    async def upload(request):
        tokens = request.query.get("tokens", "256")
        if tokens not in ("64", "256", "768"):
            return web.json_response({"error": "tokens is 64, 256 or 768"}, status=400)
        sized = decoder.with_options(size=sureframe.PixelBudget(int(tokens) * PATCH**2, multiple=PATCH))
        try:
            clip = await sized.asample(await request.read(), SAMPLER, deadline=deadline)
        except sureframe.VideoError as error:
            return web.json_response({"error": error.reason, "message": error.message}, status=422)
        except sureframe.SureframeError as error:  # It is overdue, or this machine is in trouble.
            return web.json_response({"error": error.reason}, status=503)
        return web.json_response(await asyncio.to_thread(answer, clip))

    async def upload_unless_busy(request):
        """In a long queue, every request would reach a worker too late for its deadline."""
        if places.locked():
            return web.json_response({"error": "busy"}, status=503)
        async with places:
            return await upload(request)

    app = web.Application(client_max_size=200 << 20)
    app.router.add_post("/", upload_unless_busy)
    return app


def main(port=8080):
    with sureframe.Decoder(interpolation="bicubic", index_cache=False) as decoder:
        # With handler_cancellation, a client that hangs up frees its worker.
        web.run_app(make_app(decoder), host="127.0.0.1", port=int(port), handler_cancellation=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
