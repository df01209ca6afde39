"""`manage` puts a model that is not trained under the same budget."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from offloadctl import AdaptiveOffload, PolicyError, offloaded_init
from offloadctl.update.inventory import is_paged
from tests.training import ADAPTIVE, ON_DISK, Twins, assert_identical, mlp, mlp_loss


def weight_bytes(model):
    return sum(param.nbytes for param in model.parameters())


@pytest.mark.parametrize("pages", [False, True], ids=["without model=", "with model="])
def test_an_averaged_model_is_counted_paged_and_updated(device, pages):
    twins = Twins(model=mlp(device), pages=pages).step()
    averages = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)) for model, _ in twins.runs]
    before = sum(twins.opt.stats().bytes.values())
    for _ in range(2):
        twins.opt.manage(averages[1])
        assert twins.opt.stats().bytes == {"gpu": 0, "cpu": 0, "nvme": before + weight_bytes(twins.model)}
    for _ in range(3):
        twins.step()
        for average, (model, _) in zip(averages, twins.runs, strict=True):
            average.update_parameters(model)
    assert all(map(is_paged, averages[1].parameters()))
    twins.assert_identical()
    twins.opt.close()
    assert not any(map(is_paged, averages[1].parameters()))
    assert_identical(*(dict(average.state_dict()) for average in averages))


def test_a_reference_is_written_once_sleeps_too_and_goes_when_it_is_dropped():
    twins, reference = Twins(policy=ADAPTIVE, pages=True).step(), mlp()
    before = twins.opt.stats().bytes["cpu"]
    twins.opt.manage(reference)
    twins.step()
    assert twins.opt.stats().moved_bytes == 0
    assert twins.opt.sleep() == before + weight_bytes(reference)
    written = twins.opt.stats().disk_written_bytes
    with torch.no_grad():
        for seed in range(2):
            assert_identical(mlp_loss(reference, seed), mlp_loss(mlp(), seed))
    twins.opt.flush()
    assert twins.opt.stats().disk_written_bytes == written
    del reference
    gc.collect()
    assert twins.opt.stats().bytes["nvme"] == before


def test_a_model_from_offloaded_init_joins_and_checkpoints_leave_it_out(tmp_path):
    with offloaded_init(ON_DISK):
        reference = mlp()
    twins = Twins(policy=ADAPTIVE, pages=True).step()
    twins.opt.manage(reference)
    twins.step().opt.save(tmp_path / "saved")
    assert not any(map(is_paged, reference.parameters()))
    Twins(pages=True).opt.load(tmp_path / "saved")
    assert_identical(list(reference.parameters()), list(mlp().parameters()))


def test_a_step_that_needs_everything_leaves_it_below():
    twins, reference = Twins(lambda params: torch.optim.LBFGS(params, max_iter=2), pages=True), mlp()
    twins.opt.manage(reference)
    twins.loss = lambda model, seed: (
        seen.append(all(map(is_paged, reference.parameters()))),
        mlp_loss(model, seed),
    )[1]
    seen = []
    twins.step().assert_identical()
    assert set(seen) == {True}


def test_a_model_that_shares_layers_counts_them_once_and_the_trained_one_can_be_given():
    twins = Twins()
    reference = copy.deepcopy(twins.model)
    reference[0] = twins.model[0]
    for model in (reference, twins.model):
        twins.opt.manage(model)
    assert twins.opt.stats().bytes["nvme"] == 2 * weight_bytes(reference) - weight_bytes(reference[0])
    twins.step(2).assert_identical()


def test_a_policy_that_names_parameters_outlasts_the_only_model():
    twins, reference, policy = Twins(), mlp(), ON_DISK | {"offload": ["optimizer", "parameters"]}
    twins.opt.manage(reference)
    twins.opt.set_policy(policy)
    del reference
    gc.collect()
    twins.opt.set_policy(policy)
    twins.step().assert_identical()


def test_what_cannot_be_managed_is_refused():
    twins, reference = Twins(policy=ON_DISK | {"offload": "optimizer"}, pages=True), mlp()
    with pytest.raises(PolicyError, match="add parameters to the policy's `offload`"):
        twins.opt.manage(reference)
    with pytest.raises(TypeError, match="not generator"):
        twins.opt.manage(reference.parameters())
    with pytest.raises(TypeError, match="manage must be a list"):
        AdaptiveOffload(torch.optim.SGD(reference.parameters()), manage=reference)
    twins.opt.set_policy(ON_DISK)
    twins.step().assert_identical()
    assert not any(map(is_paged, reference.parameters()))


def test_weights_that_no_step_rewrites_leave_first_and_small_ones_last():
    torch.manual_seed(0)
    trained, frozen, reference = (nn.Linear(256, width) for width in (256, 128, 128))
    model = nn.Sequential(trained, frozen.requires_grad_(False))
    policy = {"placement": {"cpu": 0.52, "nvme": 0.48}, "offload": "parameters"}
    opt = AdaptiveOffload(torch.optim.SGD(trained.parameters()), policy, model, manage=[reference])
    for _ in range(3):
        written = opt.stats().disk_written_bytes
        model(torch.ones(256)).sum().backward()
        opt.step()
        opt.flush()
    assert opt.stats().disk_written_bytes == written
    assert [is_paged(layer.weight) for layer in (trained, frozen, reference)] == [False, True, True]
    assert not any(is_paged(layer.bias) for layer in (trained, frozen, reference))


def test_a_model_that_was_built_on_disk_joins_a_wrapper_without_one():
    with offloaded_init(ON_DISK):
        reference = mlp()
    opt = AdaptiveOffload(torch.optim.SGD(mlp().parameters()), {"nvme": "off"})
    opt.manage(reference)
    assert opt.stats().bytes == {"gpu": 0, "cpu": sum(p.nbytes for p in reference.parameters()), "nvme": 0}
    assert_identical(list(reference.parameters()), list(mlp().parameters()))
