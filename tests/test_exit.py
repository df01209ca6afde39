"""A program ends with its own exit code, whatever offloadctl was doing at the time."""

import atexit
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

from offloadctl import AdaptiveOffload
from offloadctl.control.pressure import Pressure
from tests.training import ON_DISK, Twins, mlp

ENGINES = ["auto", "aiofiles"]
kept = []


def trained(engine):
    """Its last writes are still in flight."""
    return Twins(policy=ON_DISK | {"nvme": {"engine": engine}}, pages=True).step(2)


def report_threads():
    print("threads:", [thread.name for thread in threading.enumerate()])


def freed_by_the_monitor(engine):
    is_sampling, is_dropped, is_freeing = threading.Event(), threading.Event(), threading.Event()

    class SlowToFree:
        def __del__(self):
            print("freed by", threading.current_thread().name)
            is_freeing.set()
            # Torch lets go of the GIL for each of these, as it does for each tensor that it frees.
            end = time.monotonic() + 1
            while time.monotonic() < end:
                torch.ones(9).add_(1)

    def monitor(pressure):
        pressure.ballast = SlowToFree()
        is_sampling.set()
        is_dropped.wait()
        return 0

    Pressure.monitor = monitor
    opt = AdaptiveOffload(torch.optim.AdamW(mlp().parameters()))
    is_sampling.wait()
    del opt
    gc.collect()
    is_dropped.set()
    is_freeing.wait()


def left_in_every_way(engine):
    trained(engine)
    cycle = trained(engine)
    cycle.itself = cycle
    reading = Twins(policy=ON_DISK | {"nvme": {"engine": engine}}).step(3)
    reading.loss(reading.model, 0).backward()  # It starts the next step's reads.
    kept.extend([reading, trained(engine)])
    raise SystemExit(7)


def failing(engine):
    kept.append(trained(engine))
    raise KeyError("the program's own")


def go_on(twins):
    twins.step().assert_identical()
    twins.opt.close()
    print("went on")


def used_by_exit_handlers(engine):
    atexit.register(go_on, trained(engine))
    twins = trained(engine)
    sys.last_handlers += [partial(go_on, twins), lambda: kept.append(trained(engine))]


def used_by_a_destructor(engine):
    class Trainer:
        def __del__(self):
            # By now modules are gone, so an error is fair. A crash or a wait for a dead thread is not.
            for use in (self.twins.model[2].weight.sum, self.twins.opt.close):
                with suppress(Exception):
                    use()
            os.write(1, f"ended, finalizing {sys.is_finalizing()}".encode())

    trainer = Trainer()
    trainer.twins, trainer.itself = trained(engine), trainer
    gc.disable()


def forked(engine):
    kept.append(trained(engine))
    watch = kept[0].opt._session._pressure._watch
    # As if the monitor had held its locks at the moment of the fork.
    locks = watch._hooks_lock, watch._stopped._cond
    for drops_the_wrapper in (False, True):
        for lock in locks:
            lock.acquire()
        if not (pid := os.fork()):
            signal.alarm(60)  # A child that hangs must not outlive the test.
            if drops_the_wrapper:
                kept.clear()
                gc.collect()
            raise SystemExit(5)
        for lock in locks:
            lock.release()
        print("child:", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    go_on(kept[0])


# Handlers run in the reverse of their order, so these run after those of torch and offloadctl.
PROGRAM = """
import atexit, sys
sys.last_handlers = []
atexit.register(lambda: [handler() for handler in (*sys.last_handlers, test_exit.report_threads)])
from tests import test_exit
getattr(test_exit, sys.argv[1])(sys.argv[2])
"""


def run(scenario, engine, code=0):
    command = [sys.executable, "-c", PROGRAM, scenario.__name__, engine]
    child = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parent.parent, timeout=240
    )
    assert child.returncode == code, child.stderr
    assert "Exception ignored" not in child.stderr
    assert "threads: ['MainThread']" in child.stdout
    return child


def test_the_monitor_may_be_freeing_the_wrapper():
    assert "freed by offloadctl-monitor" in run(freed_by_the_monitor, "auto").stdout


@pytest.mark.parametrize("engine", ENGINES)
def test_wrappers_that_were_never_closed_leave_the_exit_code_alone(engine):
    run(left_in_every_way, engine, code=7)


def test_an_uncaught_exception_keeps_its_code():
    assert run(failing, "aiofiles", code=1).stderr.endswith("""KeyError: "the program's own"\n""")


@pytest.mark.parametrize("engine", ENGINES)
def test_exit_handlers_can_train_close_and_wrap(engine):
    assert run(used_by_exit_handlers, engine).stdout.count("went on") == 2


@pytest.mark.parametrize("engine", ENGINES)
def test_a_destructor_ends_while_the_interpreter_shuts_down(engine):
    assert "ended, finalizing True" in run(used_by_a_destructor, engine).stdout


@pytest.mark.parametrize("engine", ENGINES)
def test_a_forked_child_exits_with_its_own_code(engine):
    output = run(forked, engine).stdout
    assert (output.count("child: 5"), output.count("went on")) == (2, 1)
