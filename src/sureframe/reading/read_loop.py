"""The one loop that takes reads to their end, a request at a time."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from sureframe.errors import BackendError, Reason, SureframeError
from sureframe.reading.context import ReadContext
from sureframe.reading.user_functions import USERS_TURN
from sureframe.reading.video_read import VideoRead
from sureframe.routing.router import BackendOff, Choice, format_of
from sureframe.runtime.connection import CacheStalled, Deadlines
from sureframe.runtime.pool import Claim
from sureframe.runtime.process import WorkerLost
from sureframe.runtime.scheduler import Stages
from sureframe.runtime.workers import Worker
from sureframe.threads import Cancelled
from sureframe.worker.protocol.messages import Answer, Frames, Plan, ReadRequest


def complete(context: ReadContext, reads: Sequence[VideoRead]) -> Stages[None]:
    """Afterwards each read has its result, which may be an error."""
    claim = context.router.cpu
    if reads and reads[0].home is not None:
        claim = claim._replace(prefers=reads[0].home)
    while True:
        pending = [read for read in reads if not read.is_done]
        if not pending:
            return
        asking = [read for read in pending if read.question is not None]
        if asking:
            yield from _call_functions(asking, claim)
            continue
        sharing = [read for read in pending if read.goes_straight_to_cpu() and not read.is_alone]
        worker = yield from _take_step(context, sharing or pending[:1], claim)
        if worker is not None:
            claim = claim._replace(prefers=worker)


def _call_functions(reads: list[VideoRead], cpu: Claim) -> Stages[None]:
    takes_turn = reads[0].needs_users_turn
    if takes_turn:
        yield USERS_TURN
    for read in reads:
        try:
            read.call_functions()
        except Cancelled:
            raise
        except Exception as error:
            read.fail(error)
    if takes_turn:
        yield cpu  # Recording a failure is no work for the user's thread.


def _take_step(context: ReadContext, reads: list[VideoRead], cpu: Claim) -> Stages[Worker | None]:
    """Send one request. Several reads share one only if all go straight to the CPU. Returns the CPU worker."""
    first = reads[0]
    try:
        choice = first.choose_backend()
    except SureframeError as error:
        first.fail(error)
        return None
    for other in reads[1:]:
        other.choice = choice
    is_on_device = choice is not None and choice.backend.accelerated
    if choice is not None and is_on_device:
        worker = yield choice.claim
    else:
        worker = context.call.worker or (yield cpu)

    try:
        answers = _exchange(context, reads, choice, worker)
    except SureframeError as error:
        answers = _after_failure(context, reads, error, worker)
    for read, answer in zip(reads, answers, strict=False):
        try:
            read.accept(answer, worker)
        except Cancelled:
            raise
        except Exception as error:
            if isinstance(error, SureframeError) or error is answer.outcome:
                error.__traceback__ = None  # It would form a cycle that keeps the source's bytes.
            read.fail(error)
        if answer.is_open:
            worker.has_open(read.step())
    return None if is_on_device else worker


def _after_failure(
    context: ReadContext, reads: list[VideoRead], error: SureframeError, worker: Worker
) -> list[Answer]:
    """The answers that stand for a request that got none. One that reads shared is held against none of them."""
    if len(reads) == 1:
        return [Answer(error.with_traceback(None), worker.stage_of_failure)]
    if isinstance(error, CacheStalled):
        context.index_cache_stalled(error)
    elif isinstance(error, WorkerLost):
        worker.report_loss(error, reads[0].name, is_shared_request=True)
    for read in reads:
        read.is_alone = True
    return []


def _exchange(
    context: ReadContext, reads: list[VideoRead], choice: Choice | None, worker: Worker
) -> list[Answer]:
    first = reads[0]
    deadlines = first.deadlines(worker)
    steps = [read.step() for read in reads]
    if choice is None:
        return worker.call(context.request(steps, None, None), [first.endpoint], deadlines)
    request = context.request(steps, choice.backend, choice.most_pixels)
    if first.window_block is not None and not choice.backend.accelerated:
        block = first.window_block._replace(continues=first.backend == choice.backend.name)
        request = replace(request, window_block=block)
    if choice is not context.router.straight_to_cpu:
        return _decode_as_routed(context, first, choice, worker, request, deadlines)

    started = time.perf_counter()
    try:
        answers = worker.call(request, [read.endpoint for read in reads], deadlines)
    except SureframeError:
        context.stats.spent(choice.backend.name, time.perf_counter() - started)
        raise
    results = [answer.outcome for answer in answers if isinstance(answer.outcome, Frames)]
    decoding = sum(frames.seconds for frames in results)
    if decoding:
        context.stats.spent(choice.backend.name, decoding)
    if results:
        context.runtime.recent_reads.note_time(answers[0].cpu_seconds)
    return answers


def _decode_as_routed(
    context: ReadContext,
    read: VideoRead,
    choice: Choice,
    worker: Worker,
    request: ReadRequest,
    deadlines: Deadlines,
) -> list[Answer]:
    """Decode on the backend that the router chose, with its self-test, its spot check and its accounts."""
    assert read.index is not None
    router = context.router
    costs = context.runtime.costs
    backend = choice.backend
    codec = format_of(read.index)
    test = router.self_test_for(backend, read.index)
    if choice.needs_ready_session and not read.is_second_try and not worker.is_ready(backend, test):
        read.choice = None  # The device's worker ended while this read was queued.
        return []
    request = replace(request, spot_check=router.breaker.start_sample(backend, codec))
    mismatches = router.breaker.mismatches(backend, codec)
    with worker.admitted(deadlines):
        router.prepare(worker, backend, test, deadlines)
        started = time.perf_counter()
        try:
            answer = _call_with_gpu_buffer(context, read, worker, request, deadlines)
            if isinstance(answer.outcome, BackendError):
                raise answer.outcome
        except BackendError as error:
            costs.record_outcome(backend.name, codec, succeeded=False)
            router.report_failure(worker, backend, test.traits, error, read.source.key)
            raise
        finally:
            seconds = time.perf_counter() - started
            context.stats.spent(backend.name, seconds)
    if isinstance(answer.outcome, Frames):
        if choice.workload is not None:
            costs.record(backend.name, choice.workload, seconds - answer.outcome.check_seconds)
        if backend.accelerated and router.breaker.mismatches(backend, codec) > mismatches:
            raise BackendOff(Reason.MISMATCH, "it gave another sample wrong frames meanwhile")
        costs.record_outcome(backend.name, codec, succeeded=True)
        router.breaker.succeeded(backend, codec, read.source.key)
    return [answer]


def _call_with_gpu_buffer(
    context: ReadContext, read: VideoRead, worker: Worker, request: ReadRequest, deadlines: Deadlines
) -> Answer:
    """Decode to the caller's GPU buffer if the frames are wanted there and can get there, or else to the host."""
    plan = request.steps[0].task
    assert isinstance(plan, Plan) and request.backend is not None
    reserved = None
    # Frames that are to be stored must come to the host.
    if context.call.frames_on_gpu and request.backend.uses_cuda and context.settings.frame_cache is None:
        buffer = context.runtime.result_buffer(request.gpu, isolate=context.settings.isolate)
        reserved = buffer.reserve(plan.array.nbytes)
    if reserved is None:
        return worker.call(request, [read.endpoint], deadlines)[0]
    try:
        (answer,) = worker.call(replace(request, on_gpu=reserved.address), [read.endpoint], deadlines)
    except BaseException:
        reserved.busy_until(worker.exit_probe())  # A killed worker may write there until it is reaped.
        raise
    if isinstance(answer.outcome, Frames):
        if answer.outcome.place == "gpu":
            answer.outcome.on_gpu = reserved
        else:
            buffer.turn_off("the worker can't open the buffer, since CUDA IPC is not allowed here")
    return answer
