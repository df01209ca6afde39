"""Every CapacityError says what fills the tier, and is logged once."""

import functools
import json
import re

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError, offloaded_init
from offloadctl.cli.main import main
from tests.children import MiB, status_bytes
from tests.limits.processes import resident_bytes_when_warm
from tests.training import ON_DISK, Twins, mlp, mlp_loss

NAMED_SIZE = re.compile(r"In use: [A-Za-z][A-Za-z ,'-]* \d[\d.,]* ?(B|[KMGT]iB)\b")
NO_RAM = {"cpu": {"limit": "10MiB"}}
NO_DISK = ON_DISK | {"nvme": {"limit": "100KiB"}}
RECORD_FIELDS = {
    *("event", "decision", "time", "started", "pid", "rank", "host", "moves", "bytes", "offload_fraction"),
    *("staging_bytes", "held_in_place_bytes", "limits", "steps", "step_seconds", "step_phases"),
    *("moved_bytes", "disk_read_bytes", "disk_written_bytes", "retries", "engine"),
}
CASES = {}


def case(function):
    """It gets the policy's `log` key and a folder, and returns the one call that must be refused."""
    CASES[function.__name__] = function
    return function


def squeezed(log, policy, pages=False):
    """Two steps with everything on disk, and then `policy`."""
    twins = Twins(policy=ON_DISK | log, pages=pages).step(2)
    twins.opt.set_policy(policy | log)
    return twins


@case
def wrapping_under_cpu_limit(log, _):
    return lambda: AdaptiveOffload(torch.optim.AdamW(mlp().parameters()), NO_RAM | log)


@case
def wrapping_under_nvme_limit(log, _):
    return lambda: AdaptiveOffload(torch.optim.AdamW(mlp().parameters()), NO_DISK | log)


@case
def wrapping_under_nvme_reserve(log, _):
    policy = ON_DISK | {"nvme": {"reserve": "99.9999999%"}}
    return lambda: AdaptiveOffload(torch.optim.AdamW(mlp().parameters()), policy | log)


@case
def building_under_nvme_limit(log, _):
    def build():
        with offloaded_init(NO_DISK | log):
            model = mlp()
        AdaptiveOffload(torch.optim.AdamW(model.parameters()), NO_DISK | log, model)

    return build


@case
def a_step_under_cpu_limit(log, _):
    return squeezed(log, NO_RAM).opt.step


@case
def a_step_under_nvme_limit(log, _):
    twins = Twins(policy=log).step(2)
    twins.opt.set_policy(NO_DISK | log)
    return twins.opt.step


@case
def a_step_with_a_closure(log, _):
    """The refusal passes through both the pass and the step."""
    return squeezed(log, ON_DISK | NO_RAM, pages=True).step


@case
def a_weight_in_a_pass(log, _):
    twins = squeezed(log, ON_DISK | NO_RAM, pages=True)
    return lambda: mlp_loss(twins.model, 0)


@case
def a_weight_in_a_pass_that_run_may_repeat(log, _):
    twins = squeezed(log, ON_DISK | NO_RAM, pages=True)
    return lambda: twins.opt.run(lambda: mlp_loss(twins.model, 0).backward())


@case
def activations_in_a_pass(log, _):
    policy = {"cpu": {"limit": resident_bytes_when_warm() + 100 * MiB}, "nvme": "off"}
    model = nn.Sequential(*(part for _ in range(60) for part in (nn.Linear(32, 32), nn.Tanh())))
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), policy | log, model)

    def iterate(rows):
        model(torch.randn(rows, 32)).sum().backward()
        opt.step()
        opt.zero_grad()

    iterate(8)
    return lambda: iterate(32_768)


@case
def touching_offloaded_state(log, _):
    twins = squeezed(log, ON_DISK | NO_RAM)
    return lambda: twins.opt.state[twins.model[2].weight]["exp_avg"].cumsum(0)


@case
def an_undivided_optimizer(log, _):
    param = torch.rand(2 * MiB, requires_grad=True)
    opt = AdaptiveOffload(torch.optim.LBFGS([param], max_iter=6), ON_DISK | log)

    def closure():
        opt.zero_grad()
        loss = param.pow(4).sum()
        loss.backward()
        return loss

    opt.step(closure)
    opt.flush()
    limit = status_bytes("VmRSS") + opt.stats().bytes["nvme"] // 2
    opt.set_policy(ON_DISK | {"cpu": {"limit": limit}} | log)
    return lambda: opt.step(closure)


@case
def closing(log, _):
    return squeezed(log, ON_DISK | NO_RAM, pages=True).opt.close


@case
def loading_a_checkpoint(log, folder):
    twins = Twins(policy=ON_DISK | log).step(2)
    twins.opt.save(folder / "checkpoint")
    twins.opt.set_policy(NO_DISK | log)
    return lambda: twins.opt.load(folder / "checkpoint")


def provoke(name, folder):
    call = CASES[name]({"log": folder / "log"}, folder)
    with pytest.raises(CapacityError) as refusal:
        call()
    return str(refusal.value)


@pytest.fixture(scope="module")
def refusal_of(run_forked, tmp_path_factory):
    """A case's message, and its log."""

    @functools.cache
    def refusal(name):
        folder = tmp_path_factory.mktemp(name)
        return run_forked(provoke, name=name, folder=folder), folder / "log"

    return refusal


@pytest.mark.parametrize("name", CASES)
def test_the_message_says_what_fills_the_tier(refusal_of, name):
    message, _ = refusal_of(name)
    assert NAMED_SIZE.search(message), message
    assert message.count("In use:") == 1, message


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_logged_once_and_reported(refusal_of, name, capfd):
    message, log = refusal_of(name)
    records = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    errors = [record for record in records if record["event"] == "error"]
    assert [record["decision"] for record in errors] == [message]
    assert errors[0].keys() >= RECORD_FIELDS
    with pytest.raises(SystemExit):
        main(["report", str(log), "--json"])
    assert [error["message"] for error in json.loads(capfd.readouterr().out)["errors"]] == [message]
