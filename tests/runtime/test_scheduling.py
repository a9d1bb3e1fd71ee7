"""Devices beside the CPU: queues, sessions, start-up, and samples that take a shared worker down."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from processes import descendants

import sureframe
from sureframe.api.decoder import reader_of
from sureframe.backends import user
from sureframe.runtime import scheduler

import numbered
from gated import Gated
from truth import eventually, numbers, python, run, shown

INTACT, OTHER, BAD = 10, 11, 12
VIDEOS = {
    frames: numbered.encode(frames=frames, clip=frames, size=(72, 128)) for frames in (INTACT, OTHER, BAD)
}
both_ways = pytest.mark.parametrize("isolate", [True, False])


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(4)
    yield pool.submit
    pool.shutdown(wait=False)


def batch_of(decoder, kinds):
    """The backend of each sample, after checking that its frames are right."""
    batch = decoder.sample_batch([VIDEOS[kind] for kind in kinds], [3, 7])
    assert [shown(frames) for frames in batch.frames] == [[(3, kind), (7, kind)] for kind in kinds]
    return batch.backends


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ({}, "fastest"),
        ({"backends": ("dali", "nvdec", "pyav")}, "ordered"),
        ({"backends": ["nvdec", "pyav"], "schedule": "fastest"}, "fastest"),
        ({"schedule": "ordered"}, "ordered"),
    ],
)
def test_the_schedule_is_ordered_when_backends_are_given(options, schedule):
    assert reader_of(sureframe.Decoder(**options)).engine.settings.schedule == schedule


@both_ways
def test_samples_that_wait_for_a_device_hold_no_cpu_worker(tmp_path, background, isolate):
    device = Gated(tmp_path, refuses=[OTHER])
    device.close_gate()
    with sureframe.Decoder(backends=[device, "pyav"], workers=1, gpu_sessions=1, isolate=isolate) as decoder:
        batch = background(batch_of, decoder, [INTACT] * 20 + [OTHER] * 3)
        eventually(lambda: decoder.stats.samples["pyav"] == 3)
        device.open_gate()
        assert batch.result() == ["device"] * 20 + ["pyav"] * 3


@both_ways
@pytest.mark.parametrize(
    ("chosen", "at_once"),
    [({}, 4), ({"gpu_sessions": 1}, 1), ({"gpu_sessions": 6}, 6)],
)
def test_a_device_decodes_as_many_samples_at_once_as_it_has_sessions(
    tmp_path, background, isolate, chosen, at_once
):
    device = Gated(tmp_path, refuses=[OTHER])
    device.close_gate()
    options = {"workers": 1, "isolate": isolate, **chosen}
    with sureframe.Decoder(backends=[device, "pyav"], **options) as decoder:
        batch = background(batch_of, decoder, [INTACT] * 9 + [OTHER])
        # Once the CPU has done the last sample, all the others have been queued for the device.
        eventually(lambda: decoder.stats.samples["pyav"] and len(device.arrivals()) >= at_once)
        processes, objects, _ = zip(*device.arrivals(), strict=True)
        device.open_gate()
        batch.result()
    assert len(processes) == at_once
    assert len(set(processes)) == 1
    assert len(set(objects)) == (at_once if isolate else 1)


def test_a_device_gets_two_sessions_for_each_engine(tmp_path, background, monkeypatch):
    monkeypatch.setattr(user._UserDevice, "engines", lambda device: 3)
    device = Gated(tmp_path, refuses=[OTHER])
    with sureframe.Decoder(
        backends=[device, "pyav"], schedule="ordered", workers=1, isolate=False
    ) as decoder:
        batch_of(decoder, [INTACT])
        device.close_gate()
        batch = background(batch_of, decoder, [INTACT] * 9 + [OTHER])
        eventually(lambda: decoder.stats.samples["pyav"] and len(device.arrivals()) >= 1 + 6)
        at_once = len(device.arrivals()) - 1
        device.open_gate()
        batch.result()
    assert at_once == 6


@both_ways
def test_the_cpu_serves_while_a_device_starts_up(tmp_path, isolate):
    device = Gated(tmp_path)
    device.close_gate("self-test")
    with sureframe.Decoder(
        backends=[device, "pyav"], schedule="fastest", workers=1, isolate=isolate
    ) as decoder:
        clip = decoder.sample(VIDEOS[INTACT], [3])
        assert [(attempt.backend, attempt.reason) for attempt in clip.attempts] == [("device", "busy")]
        eventually(lambda: len(device.arrivals("self-test")) == 4)
        assert batch_of(decoder, [INTACT] * 8) == ["pyav"] * 8
        assert decoder.stats.fallbacks["device"] == {"busy": 9}
        device.open_gate("self-test")
        eventually(lambda: "device" in batch_of(decoder, [INTACT] * 8))
        assert decoder.quarantine.entries(None) == []


@both_ways
def test_the_cpu_takes_the_samples_that_a_stuck_device_has_no_room_for(tmp_path, background, isolate):
    device = Gated(tmp_path)
    options = {"schedule": "fastest", "workers": 1, "gpu_sessions": 2, "isolate": isolate}
    with sureframe.Decoder(backends=[device, "pyav"], **options) as decoder:
        eventually(lambda: "device" in batch_of(decoder, [INTACT] * 8))
        before = decoder.stats.samples["pyav"]
        device.close_gate()
        batch = background(batch_of, decoder, [INTACT] * 60)
        eventually(lambda: decoder.stats.samples["pyav"] >= before + 40)
        device.open_gate()
        batch.result()


def test_a_lone_device_is_waited_for_under_either_schedule(tmp_path):
    with sureframe.Decoder(backends=[Gated(tmp_path)], schedule="fastest", isolate=False) as decoder:
        assert batch_of(decoder, [INTACT] * 6) == ["device"] * 6


def test_a_sample_goes_back_to_a_busy_device_if_the_cpu_backend_fails(tmp_path):
    backends = [Gated(tmp_path), Gated(tmp_path, "cpu", accelerated=False, faults={INTACT: "error"})]
    with sureframe.Decoder(backends=backends, schedule="fastest", isolate=False) as decoder:
        clip = decoder.sample(VIDEOS[INTACT], [3])
    assert clip.backend == "device"
    assert [(attempt.backend, attempt.reason) for attempt in clip.attempts] == [("cpu", "decode_failed")]


@pytest.mark.parametrize(("fault", "reason"), [("crash", "crash"), ("hang", "timeout"), ("spin", "timeout")])
def test_a_sample_that_takes_the_devices_worker_down_gets_no_neighbour_blamed(
    tmp_path, background, fault, reason
):
    device = Gated(tmp_path, faults={BAD: fault})
    device.close_gate()
    with sureframe.Decoder(backends=[device, "pyav"], timeout=2, gpu_sessions=4) as decoder:
        batch = background(batch_of, decoder, [INTACT, OTHER, BAD, INTACT])
        eventually(lambda: len(device.arrivals()) >= 4)
        device.open_gate()
        assert batch.result() == ["device", "device", "pyav", "device"]
        assert decoder.stats.fallbacks == {"device": {reason: 1}}
        assert decoder.quarantine.entries(None) == []
    assert len({pid for pid, _, _ in device.arrivals()[:4]}) == 1, "all four were in the worker that was lost"


@pytest.mark.parametrize("fault", ["error", "crash"])
def test_a_file_is_noted_only_if_it_fails_again_after_the_device_has_decoded_others(tmp_path, fault):
    device = Gated(tmp_path, faults={BAD: fault}, waits_for_faults=False)
    with sureframe.Decoder(backends=[device, "pyav"]) as decoder:
        assert batch_of(decoder, [BAD]) + batch_of(decoder, [BAD]) == ["pyav"] * 2
        assert decoder.quarantine.entries(None) == []
        assert batch_of(decoder, [INTACT]) + batch_of(decoder, [BAD]) == ["device", "pyav"]
        (entry,) = decoder.quarantine.entries(None)
    assert entry.status == "ok"
    assert entry.size == len(VIDEOS[BAD])
    assert entry.refused_by == ("device",)


def test_samples_do_not_wait_for_a_lost_device_when_the_cpu_can_serve(tmp_path, background):
    device = Gated(tmp_path)
    with sureframe.Decoder(backends=[device, "pyav"], schedule="fastest", workers=1) as decoder:
        eventually(lambda: "device" in batch_of(decoder, [INTACT] * 8))
        device.close_gate(), device.close_gate("self-test")
        before = len(device.arrivals())
        batch = background(
            lambda: eventually(lambda: batch_of(decoder, [INTACT] * 30) and device.arrivals()[before:])
        )
        psutil.Process(eventually(lambda: device.arrivals()[before:])[0][0]).kill()
        batch.result()
        assert decoder.stats.fallbacks["device"]["crash"]
        assert decoder.quarantine.entries(None) == []


def test_a_neighbours_progress_does_not_extend_a_samples_deadline(tmp_path, background, events):
    device = Gated(tmp_path, faults={BAD: "hang"})
    device.close_gate()
    with sureframe.Decoder(backends=[device, "pyav"], timeout=1, gpu_sessions=2) as decoder:
        batch = background(batch_of, decoder, [INTACT, BAD])
        eventually(lambda: any(event["reason"] == "timeout" for event in events("worker_lost")))
        device.open_gate()
        assert batch.result() == ["device", "pyav"]


def test_time_in_a_devices_queue_does_not_count_against_a_deadline(tmp_path, background, events):
    device, clock = Gated(tmp_path), Gated(tmp_path, "clock", accelerated=False, faults={BAD: "hang"})
    device.close_gate()
    with sureframe.Decoder(backends=[device, "pyav"], timeout=0.5, gpu_sessions=1) as decoder:
        batch = background(batch_of, decoder, [INTACT, OTHER])
        eventually(device.arrivals)
        with pytest.raises(sureframe.VideoError, match="timeout"):  # Two whole deadlines pass.
            sureframe.Decoder(backends=[clock], timeout=0.5).sample(VIDEOS[BAD], 1)
        device.open_gate()
        assert batch.result() == ["device", "device"]
    assert len(events("worker_lost")) == 1


@pytest.mark.parametrize("schedule", ["ordered", "fastest"])
@pytest.mark.parametrize(("fault", "reason"), [("error", "decode_failed"), ("crash", "crash")])
def test_a_failed_self_test_turns_the_codec_off_and_marks_no_file(tmp_path, events, schedule, fault, reason):
    device = Gated(tmp_path, faults={"self-test": fault})
    with sureframe.Decoder(backends=[device, "pyav"], schedule=schedule, gpu_sessions=2) as decoder:
        assert batch_of(decoder, [INTACT, OTHER]) == ["pyav"] * 2
        (warning,) = eventually(lambda: events("backend_off"))
        assert (warning["codec"], warning["reason"]) == ("h264", reason)
        assert decoder.sample(VIDEOS[INTACT], 1).attempts[0].reason == reason
        assert decoder.quarantine.entries(None) == []


def test_closing_ends_samples_that_run_on_a_device_or_wait_for_it(tmp_path, background):
    device, before = Gated(tmp_path), descendants()
    device.close_gate()
    decoder = sureframe.Decoder(backends=[device, "pyav"], gpu_sessions=1)
    calls = [background(batch_of, decoder, [INTACT] * 3), background(decoder.sample, VIDEOS[INTACT], 1)]
    pools = reader_of(decoder).engine.runtime.scheduler._pools
    eventually(lambda: device.arrivals() and sum(len(pool._waiting) for pool in pools.values()) == 3)
    decoder.close()
    for call in calls:
        with pytest.raises(sureframe.SureframeError, match="closed"):
            call.result()
    assert descendants() <= before
    device.open_gate()
    with decoder:
        assert batch_of(decoder, [INTACT]) == ["device"]


def test_a_sample_that_is_closed_before_it_is_routed_starts_no_device(tmp_path):
    before = descendants()
    decoder = sureframe.Decoder(backends=[Gated(tmp_path), "pyav"], schedule="fastest")
    with pytest.raises(sureframe.SureframeError, match="closed"):
        decoder.sample(VIDEOS[INTACT], lambda info: decoder.close() or 1)
    assert not reader_of(decoder).engine.runtime.scheduler._pools
    assert descendants() <= before


@pytest.mark.parametrize("after_start", [False, True])
def test_ctrl_c_while_a_task_is_being_started_costs_no_worker(monkeypatch, after_start):
    def interrupted(thread):
        monkeypatch.undo()
        if after_start:
            thread.start()
        raise KeyboardInterrupt

    with sureframe.Decoder(workers=1, isolate=False) as decoder:
        monkeypatch.setattr(scheduler.TaskThread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            batch_of(decoder, [INTACT] * 2)
        assert batch_of(decoder, [INTACT] * 2) == ["pyav"] * 2


@both_ways
def test_a_sampler_function_may_use_the_decoder(isolate):
    with sureframe.Decoder(workers=1, isolate=isolate) as decoder:

        def last_of_other(info):
            return decoder.sample_batch([VIDEOS[INTACT]] * 2, [-1]).indices[0].tolist()

        assert numbers(decoder.sample(VIDEOS[BAD], last_of_other).frames) == [INTACT - 1]
        assert decoder.sample_batch([VIDEOS[BAD]] * 3, last_of_other).indices.tolist() == [[INTACT - 1]] * 3


def test_a_loader_keeps_every_session_of_a_device_fed(tmp_path, background):
    device = Gated(tmp_path)
    device.close_gate()
    options = {"backends": [device, "pyav"], "workers": 1, "gpu_sessions": 8, "isolate": False, "crop": 64}
    loader = sureframe.VideoLoader(sureframe.VideoDataset([VIDEOS[INTACT]] * 20, 2, **options))
    batches = background(list, loader)
    eventually(lambda: len(device.arrivals()) == 8)
    device.open_gate()
    assert [batch.backends for batch in batches.result()] == [["device"]] * 20


def test_a_script_exits_cleanly_while_a_device_starts_up(tmp_path):
    code = """
        import sureframe
        from gated import Gated
        from truth import GOOD, eventually
        device = Gated(sys.argv[1])
        device.close_gate("self-test")
        print(sureframe.sample(GOOD / "h264.mp4", 2, backends=[device, "pyav"], schedule="fastest").backend)
        eventually(lambda: device.arrivals("self-test"))
    """
    done = run(python(code, tmp_path))
    assert (done.stdout, done.stderr) == ("pyav\n", "")
