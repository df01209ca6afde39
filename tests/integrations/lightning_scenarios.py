"""The wrapper under Lightning, by itself and with `OffloadCallback`."""

import os

import lightning
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

from offloadctl import AdaptiveOffload, CheckpointError
from offloadctl.integrations.lightning import OffloadCallback
from tests.integrations import frameworks
from tests.integrations.frameworks import STEPS, Net, Shifts, adamw, peak_rise, samples, weights
from tests.training import ON_DISK


class _Module(lightning.LightningModule):
    def __init__(self, policy, pages=False, is_large=False):
        super().__init__()
        self.net, self._policy, self._pages = Net(is_large), policy, pages

    def training_step(self, batch, _index):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        self.opt = adamw(self)
        if self._policy:
            self.opt = AdaptiveOffload(self.opt, self._policy, self if self._pages else None)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.opt, 0.9)
        return [self.opt], [{"scheduler": scheduler, "interval": "step"}]


class _ShiftsAndSaves(lightning.Callback):
    def __init__(self, path):
        self.shifts, self._path = Shifts(), path

    def on_train_batch_end(self, trainer, module, _outputs, _batch, index):
        if index % 2:
            self.shifts.after_step(module.opt)

    def on_train_epoch_end(self, trainer, _module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(self._path)


def _lightning(folder, **options):
    quiet = dict(enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    return lightning.Trainer(
        **{"accelerator": "cpu", "logger": False} | options, **quiet, default_root_dir=folder
    )


def _fit(folder, precision, module, callbacks=(), resume=None):
    size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # A fit deletes WORLD_SIZE.
    options = dict(devices=size, strategy="ddp", use_distributed_sampler=False) if size > 1 else {}
    if precision == "scaled":
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))]
    else:
        options["precision"] = precision
    trainer = _lightning(
        folder,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[*callbacks],
        **options,
    )
    trainer.fit(
        module,
        DataLoader(samples(2 * STEPS * size)[int(os.environ.get("RANK", 0)) :: size], batch_size=2),
        ckpt_path=resume,
    )
    return weights(module)


def lightning_parity(folder, precision):
    """Each checkpoint is resumed in the other way than it was saved: with the callback, or without."""
    expected, path = _fit(folder, precision, _Module(None)), folder / "halfway.ckpt"
    for pages in (False, True):
        for resume, has_callback in ((None, pages), (path, not pages)):
            shifting = _ShiftsAndSaves(path)
            callbacks = [shifting, *[OffloadCallback()] * has_callback]
            actual = _fit(folder, precision, _Module(ON_DISK, pages), callbacks, resume)
            frameworks.assert_trained_alike(actual, expected)
            shifting.shifts.check(Net(), pages)


def lightning_with_a_disk_each(folder):
    """The second rank's node has a file of the same step from another run, and then none."""
    rank, paths = int(os.environ["RANK"]), {}
    for precision in ("32-true", "bf16-mixed"):
        paths[precision] = folder / f"{precision}.ckpt"
        _fit(folder, precision, _Module(ON_DISK), [_ShiftsAndSaves(paths[precision]), OffloadCallback()])
    for other in (paths["bf16-mixed"], None):
        with pytest.raises(CheckpointError, match="different saves"):
            _fit(
                folder, "32-true", _Module(ON_DISK), [OffloadCallback()], other if rank else paths["32-true"]
            )
    resumed = _fit(folder, "32-true", _Module(ON_DISK), [OffloadCallback()], paths["32-true"])
    frameworks.assert_trained_alike(resumed, _fit(folder, "32-true", _Module(None)))


class _AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def _fit_large(folder, module, steps, device="cpu", callbacks=(), resume=None, **options):
    strategy = SingleDeviceStrategy(device, _AnyDevice())
    trainer = _lightning(
        folder, accelerator="auto", strategy=strategy, max_steps=steps, callbacks=[*callbacks], **options
    )
    trainer.fit(module, DataLoader(samples(2), batch_size=2), ckpt_path=resume)
    return trainer


def lightning_memory(folder):
    """Returns the rises of the resident size in a stock save, and in the callback's save and resume."""
    logger = CSVLogger(folder)
    module, path = _Module(ON_DISK, is_large=True), folder / "large.ckpt"
    trainer = _fit_large(folder, module, 1, logger=logger, log_every_n_steps=1, callbacks=[OffloadCallback()])
    module.zero_grad()
    with peak_rise() as save:
        trainer.save_checkpoint(path)
    resumed = _Module(ON_DISK, is_large=True)
    with peak_rise() as resume:
        _fit_large(folder, resumed, 1, callbacks=[OffloadCallback()], resume=path)
    del trainer.strategy.save_checkpoint  # The callback's.
    with peak_rise() as stock_save:
        trainer.save_checkpoint(path)
    return stock_save.nbytes, save.nbytes, resume.nbytes, resumed.opt.stats().bytes, logger.log_dir


def lightning_on_a_gpu(folder):
    """Returns where the state is after a fit, and after a resume, each with its teardown."""
    device, path, placed = frameworks.install_simulated_gpu(), folder / "gpu.ckpt", {}
    cases = {"state": (ON_DISK, False), "model": (ON_DISK, True), "cpu": ({"update_on": "cpu"}, False)}
    for name, (policy, pages) in cases.items():
        first, second = _Module(policy, pages), _Module(policy, pages)
        _fit_large(folder, first, 1, device, [OffloadCallback()]).save_checkpoint(path)
        _fit_large(folder, second, 1, device, [OffloadCallback()], path)
        placed[name] = first.opt.stats().bytes, second.opt.stats().bytes
    return placed


def lightning_alone_on_a_gpu(folder):
    """Returns where the state is after the teardown."""
    device, path, placed = frameworks.install_simulated_gpu(), folder / "gpu.ckpt", {}
    for name, policy in {
        "nvme": ON_DISK | {"cpu": {"reserve": "99.9%"}},
        "cpu": {"update_on": "cpu"},
    }.items():
        first, second, whole = _Module(policy), _Module(policy), _Module(policy)
        _fit_large(folder, first, 1, device).save_checkpoint(path)
        _fit_large(folder, second, 2, device, resume=path)
        _fit_large(folder, whole, 2, device)
        frameworks.assert_trained_alike(weights(second), weights(whole))
        placed[name] = first.opt.stats().bytes
    return placed


def lightning_with_fp16_masters(folder):
    """Returns the weights after one step on a gradient that is below the range of fp16, and is clipped."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(4, dtype=torch.float16))

        def training_step(self, _batch, _index):
            return self.weight.float().sum() * 2.0**-30

        def configure_optimizers(self):
            sgd = torch.optim.SGD(self.parameters(), lr=2.0**30)
            return AdaptiveOffload(sgd, ON_DISK | {"master_weights": True}, self)

    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**24))
    clipping = dict(gradient_clip_val=2.0**-31, gradient_clip_algorithm="value")
    _lightning(folder, max_steps=1, plugins=[precision], **clipping).fit(module := Module(), DataLoader([0]))
    return module.weight.tolist()
