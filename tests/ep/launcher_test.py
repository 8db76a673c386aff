"""A job with a dead or stuck rank fails and leaves no process behind."""

import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest

from tests.ep import launcher

# Rank 2 meets its fate once all have said who they are. The others wait for it, as in a collective.
RANK = """
import os, signal, sys, time
from tests.ep import launcher
launcher.die_with_launcher()
folder, fate, rank, _ = sys.argv[1:]
print("started", flush=True)
open(f"{folder}/{os.getpid()}", "x").close()
while len(os.listdir(folder)) < 4:
    time.sleep(0.01)
if rank == "2":
    os.kill(os.getpid(), int(fate))
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("fate", "error", "message", "patience"),
    [
        (signal.SIGKILL, ChildProcessError, "rank 2 ended with status -9", 50),
        (signal.SIGSTOP, TimeoutError, "no rank has printed", 5),
    ],
)
def test_a_bad_rank_fails_the_job_and_all_are_ended(tmp_path, fate, error, message, patience):
    command = [sys.executable, "-c", RANK, tmp_path, str(int(fate))]
    with pytest.raises(error, match=message):
        launcher.launch(command, 4, patience=patience)
    pids = os.listdir(tmp_path)
    assert len(pids) == 4
    assert not any(map(is_running, pids))


def is_running(pid):
    try:
        return "(zombie)" not in pathlib.Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_ranks_die_with_their_launcher(tmp_path):
    code = "import sys; from tests.ep import launcher; launcher.launch(sys.argv[1:], 4)"
    command = [sys.executable, "-c", code, sys.executable, "-c", RANK, tmp_path, "0"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment) as job:
        started = eventually(lambda: len(os.listdir(tmp_path)) == 4)
        job.kill()
    assert started
    assert eventually(lambda: not any(map(is_running, os.listdir(tmp_path))))
