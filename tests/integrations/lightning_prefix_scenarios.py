"""Unedited Lightning programs, in a process that calls `enable` once they have run bare."""

import gc
import io
import os
import pickle
import tempfile
from contextlib import contextmanager, redirect_stderr
from fractions import Fraction
from functools import partial
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from lightning.fabric.plugins.io import torch_io
from lightning.fabric.utilities import cloud_io
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch.distributed.optim import ZeroRedundancyOptimizer

import offloadctl
from offloadctl import _native
from offloadctl.integrations.lightning import OffloadCallback
from offloadctl.integrations.lightning.wrappers import wrappers_of
from offloadctl.integrations.trainers import has_offloaded_weights
from tests import simulated_gpu
from tests.children import MiB, cap_data
from tests.integrations import (
    frameworks,
    lightning_program,
    quick_deepspeed,  # noqa: F401
)
from tests.integrations.frameworks import peak_rise
from tests.integrations.lightning_program import batches, digest, model_class
from tests.long import IS_LONG
from tests.training import ON_DISK

PACKAGE = "lightning.pytorch"
Stock = model_class(PACKAGE)


class _DeepSpeedOnTheCpu(strategies.DeepSpeedStrategy):
    """Lightning offers it only on GPUs."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        with patch.object(strategies.deepspeed, "_validate_device_index_selection"):
            strategies.DDPStrategy.setup_environment(self)


def _strategy(engine):
    size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if engine.startswith("zero"):
        made = _DeepSpeedOnTheCpu(
            stage=int(engine[-1]), reduce_bucket_size=10**4, allgather_bucket_size=10**4
        )
    elif engine.startswith("fsdp2"):
        made = strategies.ModelParallelStrategy(size, 1, save_distributed_checkpoint=engine == "fsdp2")
    else:
        made = engine
    return dict(strategy=made, devices=size)


def _fit(folder, engine="auto", package=PACKAGE, model=None, resume=None, **options):
    model = model_class(package)() if model is None else model
    trainer = lightning_program.trainer(package, folder, **_strategy(engine) | options)
    trainer.fit(model, batches(), ckpt_path=resume)
    return trainer


def _outcome(trainer):
    model = trainer.lightning_module
    return digest(model), model.losses, trainer.callback_metrics["loss_epoch"].item()


def _disk_bytes(trainer):
    return sum(opt.stats().bytes["nvme"] for opt in wrappers_of(trainer.strategy))


@contextmanager
def _lines():
    lines = []
    with redirect_stderr(io.StringIO()) as said:
        yield lines
    lines += [line for line in said.getvalue().splitlines() if line.startswith("offloadctl: ")]


def lightning_runs(folder, engine, package, name, policy=None, resume=None):
    """Returns the outcomes of a whole run and of a resumed one, their bytes on disk, and what was said."""
    if policy:
        offloadctl.enable(policy)
    options = dict(accumulate_grad_batches=2) if engine == "auto" else {}
    options |= {} if engine.startswith("fsdp2") else dict(gradient_clip_val=0.5)

    class Saves(import_module(package).Callback):
        def on_train_epoch_end(self, trainer, _model):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint(folder / name)

    with _lines() as said:
        trainers = [_fit(folder, engine, package, callbacks=[Saves()], **options)]
    if resume:
        trainers.append(_fit(folder, engine, package, resume=folder / resume, **options))
    return list(map(_outcome, trainers)), list(map(_disk_bytes, trainers)), said


class _Manual(Stock):
    def __init__(self, use_pl_optimizer=True):
        super().__init__()
        self.automatic_optimization, self._use_pl_optimizer = False, use_pl_optimizer

    def training_step(self, batch, index):
        for optimizer in self.optimizers(self._use_pl_optimizer):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(super().training_step(dict(batch), index))
                optimizer.step()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net[:3].parameters()), torch.optim.RMSprop(self.net[3:].parameters())

    def on_before_optimizer_step(self, optimizer):
        assert optimizer in self.trainer.optimizers


class _Plateau(Stock):
    def configure_optimizers(self):
        self.opt = torch.optim.AdamW(self.parameters(), lr=0.01, fused=True)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(self.opt, "max", patience=0)
        return {"optimizer": self.opt, "lr_scheduler": scheduler, "monitor": "loss_epoch"}


class _ClipsByItself(_Plateau):
    """Lightning leaves unscaling to a fused optimizer, and then refuses to clip."""

    def on_before_optimizer_step(self, optimizer):
        self.losses.append(self.net[0].bias.grad.nan_to_num().abs().max().item())
        self.trainer.precision_plugin.scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)


class _KeepsItsOptimizer(Stock):
    def configure_optimizers(self):
        return self.opt if hasattr(self, "opt") else super().configure_optimizers()[0]


class _Validates(Stock):
    def validation_step(self, batch, _index):
        self.log("validation", self.loss(batch["inputs"]), batch_size=2)

    test_step = validation_step

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.2.weight"] *= 2


class _Tunable(Stock):
    lr = 0.01

    def configure_optimizers(self):
        self.opt = torch.optim.AdamW(self.parameters(), lr=self.lr)
        return self.opt


class _Compilable(Stock):
    def training_step(self, batch, _index):
        return self.loss(batch["inputs"])

    def on_train_batch_end(self, outputs, *_):
        self.log("loss", outputs["loss"], on_epoch=True, batch_size=2)


class _CallsItsClosure(Stock):
    def configure_optimizers(self):
        self.opt = torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)
        return self.opt

    def training_step(self, batch, index):
        return super().training_step(dict(batch), index)


class _Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.net[2])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.net[2], optimizer)


class _TrainsTheUnfrozen(Stock):
    def configure_optimizers(self):
        self.opt = torch.optim.AdamW([param for param in self.parameters() if param.requires_grad])
        return self.opt


class _LooksAhead(torch.optim.Optimizer):
    """It keeps another optimizer under the name that `LightningOptimizer` uses."""

    def __init__(self, params):
        self._optimizer = torch.optim.AdamW(params)
        super().__init__(self._optimizer.param_groups, {})

    def step(self, closure=None):
        loss = self._optimizer.step(closure)
        for param in (param for group in self.param_groups for param in group["params"]):
            slow = self.state[param].setdefault("slow", param.data.clone())
            param.data.copy_(slow.lerp_(param.data, 0.5))
        return loss


class _OnlyLikeAnOptimizer:
    """Lightning asks for no more."""

    def __init__(self, params):
        inner = torch.optim.AdamW(params)
        for name in (
            "param_groups",
            "defaults",
            "state",
            "step",
            "zero_grad",
            "state_dict",
            "load_state_dict",
        ):
            setattr(self, name, getattr(inner, name))


class _TrainsWith(Stock):
    def __init__(self, kind):
        super().__init__()
        self._kind = kind

    def configure_optimizers(self):
        self.opt = self._kind(self.parameters())
        return self.opt


class _SwapsTheOptimizer(callbacks.Callback):
    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            model.opt = torch.optim.RMSprop(model.parameters(), lr=0.001)
            trainer.optimizers = [model.opt]


def _programs(folder):
    def resumed_by_hand():
        _fit(folder).save_checkpoint(folder / "by-hand")
        trainer, model = lightning_program.trainer(PACKAGE, folder), Stock()
        model.load_state_dict(trainer.strategy.load_checkpoint(folder / "by-hand")["state_dict"])
        trainer.fit(model, batches())
        return trainer

    def best_is_tested():
        best = callbacks.ModelCheckpoint(tempfile.mkdtemp(dir=folder), monitor="validation")
        trainer = lightning_program.trainer(PACKAGE, folder, callbacks=[best], enable_checkpointing=True)
        trainer.fit(model := _Validates(), batches(), batches())
        metrics = dict(trainer.callback_metrics)
        trainer.test(model, batches(), ckpt_path="best", verbose=False)
        trainer.callback_metrics.update(metrics)
        return trainer

    def tuned():
        trainer, model = lightning_program.trainer(PACKAGE, folder), _Tunable()
        Tuner(trainer).lr_find(model, batches(24), num_training=20, max_lr=0.01)
        trainer.fit(model, batches())
        return trainer

    def compiled():
        return _fit(folder, model=torch.compile(_Compilable(), backend="aot_eager"))

    def scaled(model):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)  # It overflows at first.
        return _fit(folder, model=model, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], max_epochs=3)

    def twice(model):
        first = _fit(folder, model=model)
        first.fit_loop.max_epochs = 3
        first.fit(model, batches())
        return _fit(folder, model=model)

    def monitored():
        return _fit(
            folder, logger=CSVLogger(folder), callbacks=[callbacks.LearningRateMonitor()], log_every_n_steps=1
        )

    return {
        "manual": lambda: _fit(folder, model=_Manual()),
        "scaled": lambda: scaled(_Plateau()),
        "unscaled by hand": lambda: scaled(_ClipsByItself()),
        "bf16": lambda: _fit(folder, precision="bf16-true"),
        "twice": lambda: twice(Stock()),
        "one optimizer twice": lambda: twice(_KeepsItsOptimizer()),
        "monitored": monitored,
        "best is tested": best_is_tested,
        "tuned": tuned,
        "resumed by hand": resumed_by_hand,
        "nested": lambda: _fit(folder, model=_TrainsWith(_LooksAhead)),
        "swapped": lambda: _fit(folder, model=_Tunable(), callbacks=[_SwapsTheOptimizer()]),
        "closure": lambda: _fit(folder, model=_CallsItsClosure()),
        "unfrozen": lambda: _fit(folder, model=_TrainsTheUnfrozen(), callbacks=[_Unfreezes()]),
        "averaged": lambda: _fit(folder, callbacks=[callbacks.WeightAveraging()]),
        "swa": lambda: _fit(folder, callbacks=[callbacks.StochasticWeightAveraging(0.01, 1)], max_epochs=3),
    } | ({"compiled": compiled} if IS_LONG else {})


def lightning_programs(folder):
    def outcomes():
        for name, program in _programs(folder).items():
            trainer = program()
            yield name, (_outcome(trainer), sorted(trainer.callback_metrics)), _disk_bytes(trainer)

    expected = {name: outcome for name, outcome, _ in outcomes()}
    offloadctl.enable(ON_DISK)
    for name, outcome, disk_bytes in outcomes():
        assert (outcome, disk_bytes > 0) == (expected[name], True), name


class _OwnStrategy(strategies.Strategy):
    """On one device, but offloadctl cannot know that."""

    root_device, is_global_zero = torch.device("cpu"), True
    global_rank, local_rank, world_size = 0, 0, 1
    model_to_device = barrier = lambda *_, **__: None
    reduce = all_gather = broadcast = lambda _, value, *__, **___: value


def lightning_leaves_alone(folder):
    """Returns what was said of an optimizer that is wrapped, stepped directly, or not covered."""

    class Wraps(Stock):
        def configure_optimizers(self):
            [optimizer], _ = super().configure_optimizers()
            return offloadctl.AdaptiveOffload(optimizer, {"nvme": "off"})

    expected = _outcome(_fit(folder, model=_Manual()))
    offloadctl.enable(ON_DISK)
    with _lines() as wrapped:
        trainer = _fit(folder, model=Wraps(), callbacks=[OffloadCallback()])
        trainer.save_checkpoint(folder / "last.ckpt")
        trainer = _fit(folder, model=Wraps(), callbacks=[OffloadCallback()], resume=folder / "last.ckpt")
        assert _disk_bytes(trainer) == 0 < len(trainer.optimizers[0].state)
    with _lines() as direct:
        assert _outcome(_fit(folder, model=_Manual(use_pl_optimizer=False))) == expected
    with _lines() as uncovered:
        _fit(folder, model=_TrainsWith(_OnlyLikeAnOptimizer))
        _fit(
            folder,
            "ddp",
            model=_TrainsWith(partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)),
        )
        _fit(folder, strategy=_OwnStrategy(_AnyDevice()), accelerator="auto")
    return wrapped, direct, uncovered


def lightning_loads_with_its_own_options(folder):
    """Releases before 2.6 unpickle any object by default, and pass no option down that says so."""
    trainer = lightning_program.trainer(PACKAGE, folder, max_epochs=1)
    trainer.fit(Stock(), batches())
    trainer.save_checkpoint(path := folder / "last.ckpt")
    torch.save(torch.load(path) | {"own": Fraction(1, 3)}, path)
    offloadctl.enable(ON_DISK)
    with pytest.raises(pickle.UnpicklingError):
        _fit(folder, resume=path)
    with patch.object(torch_io, "pl_load", lambda path, **_: cloud_io._load(path, weights_only=False)):
        assert len(_fit(folder, resume=path).lightning_module.losses) == 4


def _failing(where, call, spoil=False):
    """A model that runs out of memory in this call of `training_step`, after it has counted and logged."""
    calls = []

    def fail(*_):
        raise torch.OutOfMemoryError("simulated")

    class Failing(Stock):
        def loss(self, inputs):
            return super().loss(torch.nn.functional.dropout(inputs, 0.1, inplace=spoil))

        def training_step(self, batch, index):
            calls.append(loss := super().training_step(batch, index))
            if len(calls) == call:
                fail() if where == "forward" else self._fail_in_backward(loss)
            return loss

        def _fail_in_backward(self, loss):
            hook = self.net[0].weight.register_hook(lambda _: hook.remove() or fail())

    return Failing()


def lightning_out_of_memory(folder, engine):
    def outcome(*failure, **options):
        trainer = _fit(folder, engine, model=_failing(*failure, **options), accumulate_grad_batches=2)
        model, progress = trainer.lightning_module, trainer.fit_loop.state_dict()
        return (_outcome(trainer), model.rows, model.mean.compute().item(), progress), trainer

    expected, _ = outcome("forward", 0)
    offloadctl.enable()
    survived = [("forward", 3), ("forward", 4), *[("backward", 3)] * (engine == "auto")]
    for failure in survived:
        actual, trainer = outcome(*failure)
        assert actual == expected, failure
        assert wrappers_of(trainer.strategy)[0].stats().retries == 1
    with pytest.raises(offloadctl.CapacityError, match=r"earlier passes|forward or backward"):
        outcome("backward", 4)
    with pytest.raises(offloadctl.CapacityError, match="forward or backward"):
        outcome("forward", 3, spoil=True)

    class Nested(type(_failing("forward", 3))):
        def on_before_batch_transfer(self, batch, _index):
            return (batch,)  # What is popped from in there is not put back.

        def training_step(self, batch, index):
            return super().training_step(batch[0], index)

    with pytest.raises(offloadctl.CapacityError, match="forward or backward"):
        _fit(folder, engine, model=Nested())


def lightning_checkpoint_memory(folder, engine, layers):
    """Returns how far RAM rises in a save and in a resume, and the bytes on disk after that."""
    offloadctl.enable(ON_DISK | {"offload": "optimizer"})
    trainer = _fit(folder, engine, model=Stock(512, layers), max_steps=1)
    trainer.lightning_module.zero_grad()
    _fit(folder, engine, max_steps=1).save_checkpoint(folder / "warm-up")
    _native.trim_heap()  # Holes that are resident already would hide a rise.
    with peak_rise() as saving:
        trainer.save_checkpoint(folder / "large")
    model = Stock(512, layers)
    with peak_rise() as resuming:
        resumed = _fit(folder, engine, model=model, resume=folder / "large", max_steps=1)
    assert digest(model) == digest(trainer.lightning_module)
    return saving.nbytes, resuming.nbytes, _disk_bytes(resumed)


def lightning_under_a_data_limit(folder, extra_bytes=None, is_enabled=False, resume=None):
    _fit(folder, max_steps=1)
    model = Stock(512, 48)
    if is_enabled:
        offloadctl.enable()
    if extra_bytes:
        cap_data(extra_bytes)
    trainer = _fit(folder, model=model, max_epochs=2 if resume else 1, resume=resume)
    trainer.save_checkpoint(folder / f"{is_enabled}-{bool(resume)}.ckpt")
    return digest(model)


class _AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def lightning_on_a_small_gpu(folder):
    device = frameworks.install_simulated_gpu()

    def fit():
        strategy = strategies.SingleDeviceStrategy(device, _AnyDevice())
        return _fit(folder, model=Stock(512, 24), accelerator="auto", strategy=strategy, max_epochs=1)

    def shrink():
        gc.collect()
        simulated_gpu.set_capacity(20 * MiB)  # Less than the weights alone.

    shrink()
    with pytest.raises(torch.OutOfMemoryError):
        fit()
    simulated_gpu.set_capacity(1024 * MiB)
    expected = _outcome(fit())
    offloadctl.enable({"gpu": {"reserve": "2MiB"}})
    roomy = fit()
    assert _outcome(roomy) == expected
    state = [value for each in roomy.optimizers[0].state.values() for value in each.values()]
    assert all(tensor.is_cpu for tensor in (*state, *roomy.lightning_module.parameters()))
    del roomy
    shrink()
    with _lines() as said:
        tight = fit()
        assert _outcome(tight) == expected
        assert has_offloaded_weights(tight.lightning_module)
        del tight
        gc.collect()
    assert simulated_gpu.violations() == []
    return said
