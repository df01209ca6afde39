"""The plain wrapper under accelerate."""

import os

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from offloadctl import AdaptiveOffload
from tests.integrations import frameworks
from tests.integrations.frameworks import STEPS, Net, Shifts, adamw, samples, weights
from tests.training import ON_DISK


def _accelerated(folder, precision, wraps, pages=False, resumes=False):
    accelerator = Accelerator(
        cpu=True, mixed_precision="no" if precision == "scaled" else precision, gradient_accumulation_steps=2
    )
    if precision == "scaled":
        # Accelerate makes a scaler only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu")
    net, shifts = Net(), Shifts()
    opt = AdaptiveOffload(adamw(net), ON_DISK, net if pages else None) if wraps else adamw(net)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    loader = DataLoader(samples(4 * STEPS * accelerator.num_processes), batch_size=2)
    model, prepared, loader, scheduler = accelerator.prepare(net, opt, loader, scheduler)
    if resumes:
        accelerator.load_state(folder)
        assert opt.stats().bytes["nvme"] >= 2 * sum(param.nbytes for param in net.parameters())
        loader = accelerator.skip_first_batches(loader, STEPS)
    for index, batch in enumerate(loader, 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            prepared.step()
            scheduler.step()
            prepared.zero_grad()
        if wraps and accelerator.sync_gradients:
            shifts.after_step(opt)
        if wraps and index == STEPS and not resumes:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    if wraps:
        shifts.check(net, pages)
    return weights(net)


def accelerate_parity(folder, precision):
    expected = _accelerated(folder, precision, wraps=False)
    for pages in (False, True):
        for resumes in (False, True):
            frameworks.assert_trained_alike(_accelerated(folder, precision, True, pages, resumes), expected)


def accelerate_on_a_gpu(folder):
    """Returns the most that was added on the device while the state was saved, prepared again and loaded."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(frameworks.install_simulated_gpu())
    accelerator, net = Accelerator(), Net(is_large=True)
    opt = AdaptiveOffload(adamw(net), ON_DISK)
    # As is usual, the model moves after that. `to` keeps its parameters for CUDA, but not for this device.
    for param in net.parameters():
        torch.utils.swap_tensors(param, torch.nn.Parameter(param.detach().to(accelerator.device)))
    model, prepared = accelerator.prepare(net, opt)
    accelerator.backward(model(torch.ones(2, 33, device=accelerator.device))["loss"])
    prepared.step()
    torch.simgpu.reset_peak_memory_stats()
    before = torch.simgpu.memory_allocated()
    accelerator.free_memory()
    accelerator.prepare(opt)
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    accelerator.end_training()
    return torch.simgpu.max_memory_allocated() - before, opt.stats().bytes


def accelerate_with_fp16_masters():
    """Returns the weights after steps on gradients below the range of fp16, and which steps were skipped."""
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    net = torch.nn.Linear(4, 1, bias=False, dtype=torch.float16)
    torch.nn.init.zeros_(net.weight)
    opt = AdaptiveOffload(torch.optim.SGD(net.parameters(), lr=2.0**30), ON_DISK | {"master_weights": True})
    model, prepared = accelerator.prepare(net, opt)
    skipped = []
    for factor in (2.0**-30, torch.inf, 2.0**-30, 2.0**-30):
        accelerator.backward(model(torch.ones(4).half()).float().sum() * factor)
        if skipped:
            accelerator.scaler.unscale_(opt)
        prepared.step()
        model.zero_grad(set_to_none=False)
        skipped.append(prepared.step_was_skipped)
    return net.weight[0].tolist(), skipped


def accelerate_with_an_overflow(wraps):
    """For a fused optimizer and another: the weights, and at each step the rate and the calls of a hook."""
    outcomes = []
    for fused in (True, False):
        accelerator, net, calls, history = Accelerator(cpu=True), Net(), [], []
        accelerator.scaler = torch.amp.GradScaler("cpu")
        opt = torch.optim.AdamW(net.parameters(), lr=0.01, fused=fused)
        opt.register_step_post_hook(lambda *_, calls=calls: calls.append(None))
        opt = AdaptiveOffload(opt, ON_DISK) if wraps else opt
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
        model, prepared, scheduler = accelerator.prepare(net, opt, scheduler)
        for factor in (torch.inf, 1, torch.inf, 1):
            accelerator.backward(model(torch.ones(33))["loss"] * factor)
            prepared.step()
            scheduler.step()
            prepared.zero_grad()
            history.append((scheduler.get_last_lr(), len(calls)))
        outcomes.append((weights(net), history))
    return outcomes
