"""Ctrl-C at any line leaves a step, a move or an access whole, or the optimizer refusing."""

import linecache
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import optim

import offloadctl
from offloadctl import StorageError
from tests.faults.runs import Run, Undivided
from tests.long import IS_LONG
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, assert_identical

POINTS = 150 if IS_LONG else 12
_TRACED = (str(Path(offloadctl.__file__).parent), str(Path(optim.__file__).with_name("adam.py")))
CASES = {
    "own step": (optim.AdamW, ADAPTIVE, ADAPTIVE, False),
    "slices": (optim.AdamW, ON_DISK, ON_DISK, False),
    "whole parameters": (optim.Adafactor, ON_DISK, ON_DISK, False),
    "undivided": (Undivided, ON_DISK, ON_DISK, False),
    "move down": (optim.AdamW, ADAPTIVE, HALF_ON_DISK, False),
    "move up": (optim.AdamW, ON_DISK, ADAPTIVE, False),
    "paged": (optim.AdamW, ON_DISK, ON_DISK, True),
}


@contextmanager
def at_line(number, interrupt, files=_TRACED):
    """Yields a list, whose one item counts the lines that have run."""
    count = [0]

    def on_line(frame, event, _):
        # Python handles no signal on its way into a `try` or out of a `with`, and has no handler there.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not text.startswith(("try:", "with ")):
            count[0] += 1
            if count[0] == number:
                interrupt()
        return on_line

    def on_call(frame, *_):
        # Python swallows what a finalizer raises.
        is_traced = frame.f_code.co_filename.startswith(files) and frame.f_code.co_name != "__del__"
        return on_line if is_traced else None

    sys.settrace(on_call)
    try:
        yield count
    finally:
        sys.settrace(None)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def ctrl_c_twice():
    ctrl_c()
    ctrl_c()


def interrupted(prepare, action, interrupt, files=_TRACED):
    """Yields fresh runs, each with the action interrupted at another line."""
    run = prepare()
    with at_line(0, interrupt, files) as lines:
        action(run)
    for number in range(1, lines[0], max(lines[0] // POINTS, 1)):
        run.opt.close(discard=True)
        run = prepare()
        try:
            with at_line(number, interrupt, files):
                action(run)
        except KeyboardInterrupt:
            print("interrupted at line", number)
            yield run


def is_refused(run):
    try:
        run.opt.state_dict()
    except StorageError:
        run.assert_refused()
        return True
    return False


def settle_step(run):
    """Returns how the interrupted step ended, after bringing both runs level."""
    if is_refused(run):
        run.load()
        return "refused"
    if torch.equal(run.model[0].weight, run.plain_model[0].weight):
        run.finish_step()
        return "not begun"
    run.plain.step()
    return "made"


@pytest.mark.parametrize("interrupt", [ctrl_c, ctrl_c_twice])
@pytest.mark.parametrize(("make", "before", "after", "pages"), CASES.values(), ids=CASES)
def test_a_step(make, before, after, pages, interrupt, machine):
    def prepare():
        run = Run(make, before, pages).step()
        run.opt.set_policy(after)
        return run.backward()

    endings = set()
    for run in interrupted(prepare, lambda run: run.opt.step(), interrupt):
        endings.add(settle_step(run))
        run.step().assert_identical()
    assert endings == {"not begun", "made"} if interrupt is ctrl_c else "not begun" in endings


@pytest.mark.parametrize("make", [optim.AdamW, Undivided])
@pytest.mark.parametrize("policy", [ADAPTIVE, ON_DISK], ids=["fits", "disk"])
def test_a_second_ctrl_c_in_the_optimizers_own_code_is_never_silent(policy, make, machine):
    prepare, endings = lambda: Run(make, policy).backward(), set()
    for run in interrupted(prepare, lambda run: run.opt.step(), ctrl_c_twice, _TRACED[1:]):
        endings.add(settle_step(run))
        run.step().assert_identical()
    assert "refused" in endings


def read_state(run):
    assert_identical(*(opt.state[model[0].weight] for model, opt in run.runs))


def swap_state(run):
    """Leaves dirty tensors to be written back, and changes no value."""
    for tensor in run.opt.state[run.model[0].weight].values():
        tensor.mul_(1)
    run.opt.set_policy(ON_DISK)


def paged_pass(run):
    run.opt.zero_grad()
    run.loss(run.model, 0).backward()


def reading_ahead(run):
    paged_pass(run)


@pytest.mark.parametrize("access", [read_state, swap_state, paged_pass, reading_ahead])
def test_an_access(access, machine):
    runs = 0
    for run in interrupted(lambda: Run(pages=access is paged_pass).step(), access, ctrl_c):
        run.step(2).assert_identical()
        runs += 1
    assert runs > POINTS // 2


def test_the_users_handler_is_called_once_and_put_back():
    calls, run = [], Run().backward()

    def handler(*_):
        calls.append(run.opt.stats().steps)

    previous = signal.signal(signal.SIGINT, handler)
    try:
        with at_line(1, ctrl_c, _TRACED[1:]):
            run.opt.step()
        assert (calls, signal.getsignal(signal.SIGINT)) == ([1], handler)
    finally:
        signal.signal(signal.SIGINT, previous)
