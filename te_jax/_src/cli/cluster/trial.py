"""Tries one transport in a worker process, which may raise, abort or hang."""

import dataclasses
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from te_jax._src.cli.cluster import workload
from te_jax._src.cli.cluster.job import Job
from te_jax._src.cli.cluster.outcome import Outcome, Trial
from te_jax._src.core import flags

# After another process has failed, the seconds that this one has to tell its own story.
_GRACE = 5
_LOG_LINES = 30


def run(job: Job, transport: str, ranks: int | None) -> Trial:
    """All processes call this together, and all get the same result."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    options = {name: option.value for name, option in flags.OPTIONS.items()}
    with tempfile.NamedTemporaryFile("r", errors="replace") as log, receiver:
        arguments = job.for_workers(transport), transport, ranks, options, sender, log.name
        worker = context.Process(target=_work, args=arguments)
        worker.start()
        sender.close()
        try:
            outcome = _watch(job, transport, worker, receiver)
            if outcome.ending:
                job.announce_failure(transport)
                outcome.log = "".join(log.readlines()[-_LOG_LINES:])
            outcomes = job.gather(f"{transport}/outcome", dataclasses.asdict(outcome))
        finally:
            worker.kill()
            worker.join(job.timeout)
    return Trial(transport, tuple(Outcome(**fields) for fields in outcomes))


def _watch(job: Job, transport: str, worker: Any, receiver: Connection) -> Outcome:
    """The worker sends its outcome so far whenever it begins a step, and again when it is done."""
    outcome, is_done = Outcome(steps=["starting"]), False
    deadline, stop = time.monotonic() + job.timeout, None
    while not is_done:
        if receiver.poll(1):
            try:
                outcome, is_done = receiver.recv()
            except EOFError:
                worker.join(job.timeout)
                return dataclasses.replace(outcome, ending=_death(worker.exitcode))
            deadline = time.monotonic() + job.timeout
            if job.process_id == 0 and not is_done:
                print(f"{transport}: {outcome.steps[-1]}", file=sys.stderr, flush=True)
        elif time.monotonic() > deadline:
            return dataclasses.replace(outcome, ending=f"hung for {job.timeout} s")
        elif stop is None and job.has_failure(transport):
            stop = time.monotonic() + _GRACE
        elif stop is not None and time.monotonic() > stop:
            return dataclasses.replace(outcome, ending="was stopped", was_stopped=True)
    return outcome


def _death(status: int | None) -> str:
    if status is not None and status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _work(
    job: Job,
    transport: str,
    ranks: int | None,
    options: dict[str, Any],
    sender: Connection,
    log: str,
) -> None:
    with open(log, "a") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    outcome = Outcome(steps=["starting"])
    try:
        for name, value in options.items():
            if flags.OPTIONS[name].value != value:
                flags.update(name, value)
        for step in workload.steps(job, transport, ranks, outcome):
            outcome.steps.append(step)
            sender.send((outcome, False))
    except Exception as error:
        traceback.print_exc()
        summary = str(error).partition("\n")[0]
        outcome.ending = f"raised {type(error).__name__}: {summary}"
    sender.send((outcome, True))
    # To leave now would take the coordinator, or a collective's peer, from a slower worker.
    threading.Event().wait()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
