"""One rank of a training job under ColossalAI, with or without offloadctl."""

from tests.integrations.colossalai_accelerator import ACCELERATOR  # isort: skip

import torch
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin
from colossalai.logging import DistributedLogger
from colossalai.zero.gemini import gemini_optimizer
from torch import distributed, nn

from offloadctl.integrations.colossalai import OffloadGeminiPlugin

# Several chunks, with parameters that straddle two ranks.
SMALL_CHUNKS = dict(min_chunk_size_m=0.04, search_range_m=0, hidden_dim=6)


class MixedAdamW(torch.optim.AdamW):
    """The reference. Stock Gemini keeps the fp32 masters, and torch steps them."""

    def step(self, div_scale):
        for group in self.param_groups:
            for master in group["params"]:
                gradient = master.grad.float()
                master.grad = gradient if div_scale == -1 else gradient / div_scale
        super().step()


gemini_optimizer._AVAIL_OPTIM_LIST.add(MixedAdamW)
# Even a line that is not shown inspects the whole stack, which takes longer than these steps do.
DistributedLogger.debug = DistributedLogger.info = DistributedLogger.warning = lambda *_, **__: None


class Net(nn.Module):
    """With tied, frozen and oddly sized parameters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(101, 65)
        widths = (65, 301, 127, 255, 65)
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        self.layers[1].bias.requires_grad_(False)
        self.norm = nn.LayerNorm(65)
        self.head = nn.Linear(65, 101, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return nn.functional.cross_entropy(self.head(self.norm(hidden)).float(), tokens.roll(1))


def groups(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    return [
        {"params": [param for param in trained if param.dim() > 1], "weight_decay": 0.1},
        {"params": [param for param in trained if param.dim() == 1], "weight_decay": 0.0},
    ]


def batch(step, micro_batch, rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + rank)
    return torch.randint(101, (8,), generator=generator).to(ACCELERATOR.device)


def join():
    distributed.init_process_group("gloo")
    return distributed.get_rank()


class Job:
    def __init__(self, plugin, make_optimizer, micro_batches=1, model=None):
        model = (model or Net()).to(ACCELERATOR.device)
        self.given = make_optimizer(groups(model), lr=1e-2)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.given, 0.9)
        self.booster = Booster(plugin=plugin)
        self.model, self.optimizer, *_ = self.booster.boost(model, self.given)
        self.micro_batches = micro_batches
        self.steps = 0

    def backward(self):
        for micro_batch in range(self.micro_batches):
            loss = self.model(batch(self.steps, micro_batch, distributed.get_rank()))
            self.booster.backward(loss, self.optimizer)

    def train(self, steps=1):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.steps += 1
        return self

    def weights(self):
        is_gemini = isinstance(self.booster.plugin, GeminiPlugin)
        if not is_gemini:
            self.model._force_wait_all_gather()
        state = self.model.state_dict(only_rank_0=False) if is_gemini else self.model.unwrap().state_dict()
        return {
            name: torch.Tensor(value.detach().float().cpu().numpy().copy()) for name, value in state.items()
        }

    def save(self, folder, **options):
        self.booster.save_model(self.model, f"{folder}/model.pt")
        self.booster.save_optimizer(self.optimizer, f"{folder}/optimizer", **options)
        distributed.barrier()

    def resume(self, folder, steps):
        self.booster.load_optimizer(self.optimizer, f"{folder}/optimizer")
        # Gemini takes a tied weight's second name for an unexpected key.
        self.booster.load_model(self.model, f"{folder}/model.pt", strict=False)
        self.steps = steps
        return self


def _options(options):
    micro_batches = options.pop("micro_batches", 1)
    defaults = SMALL_CHUNKS | dict(precision="bf16", enable_gradient_accumulation=micro_batches > 1)
    return micro_batches, defaults | options


def stock(make_optimizer=MixedAdamW, model=None, **options):
    micro_batches, options = _options(options)
    # Its other way of reducing needs pinned memory.
    return Job(GeminiPlugin(**options, enable_async_reduce=False), make_optimizer, micro_batches, model)


def offloaded(policy=None, make_optimizer=torch.optim.AdamW, model=None, **options):
    micro_batches, options = _options(options)
    return Job(OffloadGeminiPlugin(policy, **options), make_optimizer, micro_batches, model)
