"""DeepSpeed's CPU optimizers under the prefix."""

import pytest
import torch

from tests.long import long

START, *GRADIENTS = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)).unbind()
CASES = ["AdamW", "Adam", "uncorrected", "Lion", "Adagrad"]


def _named(deepspeed_ranks, is_prefixed):
    arguments = dict(is_prefixed=is_prefixed, start=START, gradients=GRADIENTS)
    return deepspeed_ranks.run("named_in_the_config", 1, **arguments)[0]


@pytest.fixture(scope="module")
def named(deepspeed_ranks):
    return _named(deepspeed_ranks, is_prefixed=True)


def _by_the_formula(case):
    weight, first, second = START.double(), 0, 0
    is_decoupled, is_corrected = case not in ("Adam", "Adagrad"), case != "uncorrected"
    for step, gradient in enumerate(GRADIENTS, 1):
        gradient = gradient.double() + 0.2 * weight * (not is_decoupled)
        if case == "Lion":
            change, first = (0.8 * first + 0.2 * gradient).sign(), 0.9 * first + 0.1 * gradient
        elif case == "Adagrad":
            second += gradient**2
            change = gradient / (second.sqrt() + 0.01)
        else:
            first, second = 0.8 * first + 0.2 * gradient, 0.9 * second + 0.1 * gradient**2
            mean, square = first / (1 - 0.8**step * is_corrected), second / (1 - 0.9**step * is_corrected)
            change = mean / (square.sqrt() + 0.01)
        weight = weight * (1 - 0.02 * is_decoupled) - 0.1 * change
    return weight.float()


@pytest.mark.parametrize("case", CASES)
def test_they_compute_what_their_options_say_with_no_op(named, case):
    name, weight = named[case]
    assert name == "DeepSpeedCPU" + (case if case in ("Lion", "Adagrad") else "Adam")
    torch.testing.assert_close(weight, _by_the_formula(case))


@long
def test_they_agree_with_deepspeeds_kernels(deepspeed_ranks, named):
    for case, (name, weight) in _named(deepspeed_ranks, is_prefixed=False).items():
        assert name == named[case][0]
        torch.testing.assert_close(named[case][1], weight)


def test_the_programs_own_instance_is_streamed_and_keeps_its_scheduler_and_its_step(deepspeed_ranks):
    stock, renamed, counting = deepspeed_ranks.run("made_by_the_program", 1)[0]
    for master, on_disk, rates, _ in (stock, renamed, counting):
        assert torch.equal(master, stock[0])
        assert on_disk >= 12 * 3 * 301**2
        assert rates == [0.25]
    assert counting[-1] == 2


@long
def test_outside_an_engine_it_is_deepspeeds_own_bit_for_bit(deepspeed_ranks):
    bare, ours = (deepspeed_ranks.run("outside_an_engine", 1, is_prefixed=flag) for flag in (False, True))
    assert ours == bare
