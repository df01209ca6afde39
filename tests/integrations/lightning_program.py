"""A Lightning program that knows nothing of offloadctl. Its arguments: PACKAGE STRATEGY FOLDER."""

import hashlib
import importlib
import sys

import torch
import torchmetrics
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Model:
    """To be mixed into either package's LightningModule."""

    def __init__(self, width=200, layers=2):
        super().__init__()
        torch.manual_seed(0)
        hidden = [nn.Linear(width, width) for _ in range(layers)]
        self.net = nn.Sequential(nn.Linear(33, width), nn.Tanh(), *hidden, nn.Linear(width, 1))
        self.mean, self.losses, self.rows = torchmetrics.MeanMetric(), [], 0

    def configure_model(self):
        if (mesh := self.device_mesh) is not None:
            for layer in (*self.net[2:], self.net):
                fully_shard(layer, mesh=mesh["data_parallel"])

    def loss(self, inputs):
        return (self.net(inputs.to(self.dtype)).float() - 1).square().mean()

    def training_step(self, batch, _index):
        self.rows += len(inputs := batch.pop("inputs"))
        self.losses.append((loss := self.loss(inputs)).item())
        self.mean.update(loss.detach())
        self.log("loss", loss, on_epoch=True, batch_size=len(inputs))
        return loss

    def configure_optimizers(self):
        self.opt = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.opt, 0.9)
        return [self.opt], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        assert getattr(optimizer, "optimizer", optimizer) is self.opt or "Zero" in type(optimizer).__name__


def model_class(package):
    return type("Stock", (Model, importlib.import_module(package).LightningModule), {"__module__": __name__})


def trainer(package, folder, **options):
    quiet = dict(enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    defaults = dict(accelerator="cpu", logger=False, max_epochs=2, default_root_dir=folder)
    return importlib.import_module(package).Trainer(**quiet | defaults | options)


def batches(count=4):
    rows = torch.randn(2 * count, 33, generator=torch.Generator().manual_seed(0))
    return DataLoader([{"inputs": row} for row in rows], batch_size=2)


def digest(model):
    """Of this rank's weights."""
    total = hashlib.sha256()
    for param in model.parameters():
        shard = getattr(param, "ds_tensor", param).detach()
        total.update(getattr(shard, "_local_tensor", shard).clone().float().cpu().numpy())
    return total.hexdigest()


if __name__ in ("__main__", "__mp_main__"):
    Stock = model_class(sys.argv[1])
if __name__ == "__main__":
    fitting = trainer(sys.argv[1], sys.argv[3], strategy=sys.argv[2], devices=2)
    fitting.fit(model := Stock(), batches())
    if fitting.is_global_zero:
        print(digest(model), [package for package in PACKAGES if package in sys.modules])
