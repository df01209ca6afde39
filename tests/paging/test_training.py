"""With `model=`, parameters and gradients move too, and results stay the same."""

import ctypes
import random
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from offloadctl import AdaptiveOffload, PolicyError
from offloadctl.update.inventory import is_paged
from tests.test_optimizer import Awkward
from tests.test_parity import random_policy
from tests.test_stand_ins import ByHand, train_both
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, assert_identical, mlp, mlp_loss

Paged = partial(Twins, pages=True)


def weight_bytes(model):
    return sum(param.nbytes for param in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    "make",
    [
        optim.AdamW,
        partial(optim.Adam, fused=True, amsgrad=True),
        optim.SGD,
        optim.Adafactor,
        partial(optim.LBFGS, max_iter=2, lr=0.1),
    ],
    ids=["AdamW", "fused", "SGD", "Adafactor", "LBFGS"],
)
def test_random_moves(make, dtype, device, request):
    rng, tiers = random.Random(request.node.name), ("cpu", "nvme", *["gpu"] * (device.type != "cpu"))
    twins = Paged(make, ON_DISK, mlp(device, dtype)).step(2)
    assert twins.opt.stats().offload_fraction == 1
    for _ in range(6):
        twins.opt.set_policy(random_policy(rng, tiers))
        twins.step()
    twins.assert_identical()


@pytest.mark.parametrize("policy", [HALF_ON_DISK, ON_DISK])
def test_awkward_parameters(policy):
    Paged(optim.AdamW, policy, Awkward(), lambda model, step: model(step)).step(4).assert_identical()


@pytest.mark.parametrize("update_on", ["compute", "cpu"])
def test_masters(update_on, device):
    model = mlp(device, torch.bfloat16)
    reference = ByHand(mlp(device, torch.bfloat16), optim.AdamW, update_on=update_on)
    policy = {"master_weights": True, "update_on": update_on}
    opt = AdaptiveOffload(optim.AdamW(model.parameters()), policy, model=model)
    train_both(model, opt, reference, [ON_DISK, ON_DISK, HALF_ON_DISK, ADAPTIVE, ON_DISK])


def test_with_room_nothing_moves(swap_folder, device):
    twins = Paged(policy=None, model=mlp(device)).step(3)
    stats = twins.opt.stats()
    assert (stats.offload_fraction, stats.moved_bytes, stats.staging_bytes) == (0, 0, 0)
    assert sum(stats.bytes.values()) == 4 * weight_bytes(twins.model)
    assert {type(param) for param in twins.model.parameters()} == {nn.Parameter}
    assert not swap_folder.exists()


@pytest.mark.parametrize(("share", "gone"), [(0.5, "s"), (0.75, "sg"), (1.0, "sgp")])
def test_state_leaves_first_and_parameters_last(share, gone):
    twins = Paged(policy={"placement": {"cpu": 1 - share, "nvme": share}}).step(2)
    twins.opt.flush()
    weight = twins.model[2].weight
    tensors = {"s": twins.opt.state[weight]["exp_avg"], "g": weight.grad, "p": weight}
    assert "".join(name for name, t in tensors.items() if type(t) not in (torch.Tensor, nn.Parameter)) == gone


@pytest.mark.parametrize(("kinds", "multiple"), [("optimizer", 2), ("gradients", 1), ("parameters", 1)])
def test_only_the_named_kinds_move(kinds, multiple):
    twins = Paged().step()
    twins.opt.set_policy({**ON_DISK, "offload": kinds})
    assert twins.step(2).opt.stats().bytes["nvme"] == multiple * weight_bytes(twins.model)
    twins.assert_identical()


def test_naming_parameters_without_a_model_is_refused():
    with pytest.raises(PolicyError, match="model=model"):
        Twins(policy={"offload": ["optimizer", "parameters"]})


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulation_clipping_and_a_scaler(foreach, set_to_none, device):
    twins, norms = Paged(partial(optim.AdamW, foreach=foreach), model=mlp(device)), []
    for model, opt in twins.runs:
        scaler = torch.amp.GradScaler(device.type)
        for step in range(4):
            opt.zero_grad(set_to_none)
            for micro_batch in range(3):
                scaler.scale(mlp_loss(model, step + micro_batch) * (torch.inf if step == 2 else 1)).backward()
            scaler.unscale_(opt)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach))
            nn.utils.clip_grad_value_(model.parameters(), 1e-4, foreach=foreach)
            scaler.step(opt)
            scaler.update()
    assert_identical(norms[4:], norms[:4])
    assert norms[0] > 0.01
    twins.assert_identical()


class Tangled(nn.Module):
    """A parent that reads its child's weights, tied weights, and a layer that runs twice or not at all."""

    def __init__(self, checkpointing):
        super().__init__()
        torch.manual_seed(0)
        self.checkpointing = checkpointing
        self.embed, self.head = nn.Embedding(300, 96), nn.Linear(96, 300, bias=False)
        self.head.weight = self.embed.weight
        self.block = nn.TransformerEncoderLayer(96, 4, 400, batch_first=True)
        self.norm, self.sometimes = nn.BatchNorm1d(8), nn.Linear(96, 96)

    def forward(self, step):
        torch.manual_seed(step)
        tokens = torch.randint(300, (2, 8)).to(self.embed.weight.device)
        hidden = self.norm(self.embed(tokens))
        for _ in range(2):
            plain = self.checkpointing is None
            hidden = (
                self.block(hidden)
                if plain
                else checkpoint(self.block, hidden, use_reentrant=self.checkpointing)
            )
        hidden = self.sometimes(hidden) if step % 2 else hidden
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())


@pytest.mark.parametrize("checkpointing", [None, False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_tangled_model_trains_and_evaluates(checkpointing, autocast, device):
    def loss(model, step):
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=autocast),
            nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        ):
            return model(step)

    twins = Paged(model=Tangled(checkpointing).to(device), loss=loss).step(3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), pytest.warns() if checkpointing else mode():
            assert_identical(*(model.eval()(0) for model, _ in twins.runs))
    for model, _ in twins.runs:
        model.train()
    twins.step().assert_identical()
    assert_identical(twins.model.state_dict(), twins.plain_model.state_dict())


def test_a_second_order_gradient():
    def loss(model, step):
        grads = torch.autograd.grad(mlp_loss(model, step), list(model.parameters()), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    Paged(loss=loss).step(3).assert_identical()


@pytest.mark.parametrize("second_has_model", [False, True])
def test_two_optimizers_share_a_model(second_has_model):
    models = mlp(), mlp()
    for model in models:
        pair = [
            optim.Muon(p for p in model.parameters() if p.dim() == 2),
            optim.AdamW(p for p in model.parameters() if p.dim() == 1),
        ]
        if model is models[1]:
            pair = [
                AdaptiveOffload(pair[0], ON_DISK, model),
                AdaptiveOffload(pair[1], ON_DISK, model if second_has_model else None),
            ]
        for step in range(3):
            model.zero_grad()
            mlp_loss(model, step).backward()
            for opt in pair:
                opt.step()
    assert_identical(*(list(model.parameters()) for model in models))


@pytest.mark.parametrize("then", ["step", "sleep", "close"])
def test_a_wrapper_inherits_the_weights_of_the_one_that_it_replaces(device, then):
    twins = Twins(model=mlp(device), pages=True).step()
    models = twins.plain_model, twins.model
    for model in models:
        mlp_loss(model, 0).backward()
    twins.plain, twins.inner = (optim.SGD(model.parameters()) for model in models)
    twins.opt = AdaptiveOffload(twins.inner, ADAPTIVE, twins.model)
    tensors = [tensor for param in twins.model.parameters() for tensor in (param, param.grad)]
    if then == "step":
        twins.plain.step()
    getattr(twins.opt, then)()
    assert set(map(is_paged, tensors)) == {then == "sleep"}
    if then != "close":
        assert sum(twins.opt.stats().bytes.values()) == sum(tensor.nbytes for tensor in tensors)
    assert_identical(
        tensors, [each for param in twins.plain_model.parameters() for each in (param, param.grad)]
    )


def test_weights_that_the_next_wrapper_has_no_disk_for_come_to_ram():
    twins = Twins(optim.SGD, pages=True).step()
    twins.opt = AdaptiveOffload(optim.SGD(twins.model.parameters()), {"nvme": "off"}, twins.model)
    twins.step(2).assert_identical()
    assert not any(map(is_paged, twins.model.parameters()))


def test_weights_are_read_ahead_and_frozen_ones_written_once():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(33, 256),
        *(nn.Linear(256, 256).requires_grad_(False) for _ in range(30)),
        nn.BatchNorm1d(256).requires_grad_(False),
    )
    twins = Paged(lambda params: optim.AdamW(list(params)[:2]), model=model).step(2)
    before, read_by_layer = twins.opt.stats(), []
    hook = twins.model[9].register_forward_hook(
        lambda *_: read_by_layer.append(twins.opt.stats().disk_read_bytes)
    )
    after = twins.step().opt.stats()
    hook.remove()
    assert read_by_layer[0] - before.disk_read_bytes > weight_bytes(model[:11])
    assert after.disk_written_bytes - before.disk_written_bytes == 4 * weight_bytes(model[0])
    assert after.disk_read_bytes - before.disk_read_bytes < 2.2 * weight_bytes(model)
    twins.assert_identical()


def test_a_frozen_weight_whose_address_a_kernel_takes_is_written_only_where_it_changed(device):
    model = mlp(device)
    model[2].requires_grad_(False)
    model[2].register_forward_pre_hook(lambda layer, _: layer.weight.data_ptr() and None)
    twins = Paged(optim.SGD, model=model).step(2)

    def written_in_a_step():
        before = twins.opt.stats().disk_written_bytes
        return twins.step().opt.stats().disk_written_bytes - before

    usual_bytes = written_in_a_step()
    assert usual_bytes == 2 * (weight_bytes(model) - weight_bytes(model[2]))
    if device.type == "cpu":
        for each, _ in twins.runs:
            ctypes.memset(each[2].weight.data_ptr(), 0, 8)
        assert usual_bytes < written_in_a_step() < usual_bytes + weight_bytes(model[2]) / 2
    twins.assert_identical()
