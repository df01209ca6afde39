"""Runs scenarios on gloo ranks over loopback: new processes, forked from one that has the imports."""

import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from offloadctl.collector import collector_paused

ROOT = Path(__file__).parent.parent.parent
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}


class RankFailed(Exception):
    """Stands for the result of a rank that raised, was killed or ran out of time."""


class Launcher:
    """`module` is imported once, so it should import the framework at its top, and compute nothing there."""

    def __init__(self, module, timeout_seconds=300, **environment):
        self._timeout_seconds = timeout_seconds
        self._server = subprocess.Popen(
            [sys.executable, "-m", __name__, module],
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def attempt(self, name, world_size=2, /, **arguments):
        """Each rank's result of the module's function, or a RankFailed. One's failure stops no other."""
        pickle.dump((name, world_size, arguments, self._timeout_seconds), self._server.stdin)
        self._server.stdin.flush()
        return [
            pickle.loads(value) if succeeded else RankFailed(value)
            for succeeded, value in pickle.load(self._server.stdout)
        ]

    def run(self, name, world_size=2, /, **arguments):
        results = self.attempt(name, world_size, **arguments)
        if failures := [str(result) for result in results if isinstance(result, RankFailed)]:
            raise RankFailed("\n".join(failures))
        return results

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._server.pid, signal.SIGKILL)
        self._server.communicate()


def _fork_rank(scenario, arguments, variables, outcome, timeout_seconds):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(timeout_seconds)
        os.environ.update({name: str(value) for name, value in variables.items()})
        result = True, pickle.dumps(scenario(**arguments))
    except BaseException:
        result = False, f"rank {variables['RANK']}: {traceback.format_exc()}"
    outcome.write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)


def _job(scenario, world_size, arguments, timeout_seconds):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ranks-", dir=ROOT / "build") as folder:
        job = dict(WORLD_SIZE=world_size, LOCAL_WORLD_SIZE=world_size, MASTER_PORT=port)
        job["OFFLOADCTL_NVME_PATH"] = Path(folder, "swap")
        outcomes = [Path(folder, str(rank)) for rank in range(world_size)]
        pids = [
            _fork_rank(scenario, arguments, job | dict(RANK=rank, LOCAL_RANK=rank), outcome, timeout_seconds)
            for rank, outcome in enumerate(outcomes)
        ]
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        return [
            (False, f"rank {path.name} ended with {code}") if code else pickle.loads(path.read_bytes())
            for path, code in zip(outcomes, codes, strict=True)
        ]


def _serve(module_name):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with collector_paused():
        importlib.import_module("torch._dynamo")  # Every optimizer's first step would.
        module = importlib.import_module(module_name)
        gc.collect()  # Or else each rank's first collection would walk all of that.
    while sys.stdin.buffer.peek(1):
        name, *job = pickle.load(sys.stdin.buffer)
        pickle.dump(_job(getattr(module, name), *job), replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
