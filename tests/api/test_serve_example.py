"""examples/serve.py, through a real server on loopback."""

import asyncio
import runpy

from aiohttp.test_utils import TestClient, TestServer
from processes import is_gone

import sureframe

import kinds
import numbered
from faults import Faulty
from truth import REPO, eventually

VARIABLE = numbered.encode(frames=len(kinds.VARIABLE_TIMES), times=kinds.VARIABLE_TIMES, size=(288, 512))
HANGING = numbered.encode(frames=13)


def test_each_upload_gets_its_answer_after_one_is_abandoned(tmp_path):
    make_app = runpy.run_path(str(REPO / "examples" / "serve.py"))["make_app"]
    backend = Faulty(tmp_path, "spin", frames=13)

    async def post(client, data, tokens=64):
        async with client.post("/", data=data, params={"tokens": tokens}) as reply:
            return reply.status, await reply.json()

    async def main(decoder):
        async with TestClient(TestServer(make_app(decoder, deadline=100))) as client:
            abandoned = asyncio.ensure_future(post(client, HANGING))
            await asyncio.to_thread(eventually, lambda: backend.calls)
            abandoned.cancel()
            # The one worker is stuck until the server learns that the client has gone.
            uploads = [(VARIABLE, 64), (VARIABLE, 256), (b"<html>", 64), (VARIABLE, "x")]
            answers = await asyncio.gather(*(post(client, *one) for one in uploads))
        async with TestClient(TestServer(make_app(decoder, deadline=0.05))) as client:
            answers.append(await post(client, HANGING))
        async with TestClient(TestServer(make_app(decoder, most_requests=1))) as client:
            calls = len(backend.calls)
            first = asyncio.ensure_future(post(client, HANGING))
            await asyncio.to_thread(eventually, lambda: len(backend.calls) > calls)
            answers.append(await post(client, VARIABLE))
            first.cancel()
        return answers

    with sureframe.Decoder(backends=[backend], workers=1) as decoder:
        small, large, bad, mistaken, overdue, busy = asyncio.run(main(decoder))
        assert is_gone(backend.calls[0])
        assert [entry.reason for entry in decoder.quarantine.entries(None)] == ["not_video"]
    assert (small[1]["grid"], large[1]["grid"]) == ([2, 12, 20], [2, 18, 32])
    assert {round(1000 * time) for time in small[1]["seconds"]} <= set(kinds.VARIABLE_TIMES)
    assert (bad[0], bad[1]["error"], mistaken[0]) == (422, "not_video", 400)
    assert overdue == (503, {"error": "deadline"})
    assert busy == (503, {"error": "busy"})
