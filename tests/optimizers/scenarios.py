"""The optimizers of other libraries, each beside the same program without offloadctl."""

import copy
import functools
import itertools
import logging
import os

import apollo_torch
import bitsandbytes.optim as bnb
import galore_torch
import optimi
import pytest
import schedulefree
import torch
import torchao.optim as ao
from grokadamw import GrokAdamW
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Adafactor, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import offloadctl
from offloadctl import AdaptiveOffload, _native
from offloadctl.checkpoint.state_classes import trusting_projectors
from offloadctl.integrations.trainers import load_mapped_state, wrapper_in
from offloadctl.integrations.transformers import OffloadTrainer
from offloadctl.tensors.composites import is_composite, taken_apart, tensors_among
from offloadctl.update.plan import UpdatePlan
from tests.children import MiB, status_bytes
from tests.integrations.frameworks import peak_rise, weights, without_a_job_of_one
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, assert_identical

logging.getLogger().setLevel(logging.WARNING)  # Importing grokadamw lowers it.
_ALL_ON_DISK = ON_DISK | {"offload": "all"}
_STEPS = 4


def _low_rank(cls, options, **arguments):
    def make(groups):
        groups[0] |= {"rank": 8, "update_proj_gap": 3, "scale": 0.5, "proj_type": "std", **options}
        return cls(groups, lr=0.01, **arguments)

    return make


OPTIMIZERS = {
    "bnb AdamW8bit": bnb.AdamW8bit,
    "bnb PagedAdamW32bit": bnb.PagedAdamW32bit,
    "bnb Lion8bit": bnb.Lion8bit,
    "bnb AdEMAMix8bit": functools.partial(bnb.AdEMAMix8bit, t_alpha=5),
    "bnb RMSprop": bnb.RMSprop,
    "torchao AdamW8bit": ao.AdamW8bit,
    "torchao AdamW4bit": ao.AdamW4bit,
    "torchao AdamWFp8": ao.AdamWFp8,
    "torchao stochastic": functools.partial(ao.AdamW8bit, bf16_stochastic_round=True),
    "schedule-free AdamW": functools.partial(schedulefree.AdamWScheduleFree, warmup_steps=3),
    "schedule-free RAdam": functools.partial(schedulefree.RAdamScheduleFree, silent_sgd_phase=False),
    "schedule-free SGD": functools.partial(schedulefree.SGDScheduleFree, lr=0.1),
    "Adafactor": functools.partial(Adafactor, beta1=0.9),
    "StableAdamW": functools.partial(optimi.StableAdamW, lr=0.01, foreach=False),
    "GrokAdamW": GrokAdamW,
    "GaLore AdamW": _low_rank(galore_torch.GaLoreAdamW, {}, no_deprecation_warning=True),
    "GaLore Adafactor": _low_rank(galore_torch.GaLoreAdafactor, {}, relative_step=False),
    "APOLLO": _low_rank(apollo_torch.APOLLOAdamW, {"proj": "random", "scale_type": "channel"}),
    "APOLLO svd": _low_rank(apollo_torch.APOLLOAdamW, {"proj": "svd", "scale_type": "tensor"}),
}


def _compile_with(backend):
    """For the rest of the process. Returns the list of graphs that are compiled."""
    graphs = []
    if backend is None:
        torch.compiler.set_stance("force_eager")
    else:
        compiler = torch._dynamo.lookup_backend(backend)
        counting = lambda graph, inputs: (graphs.append(graph), compiler(graph, inputs))[1]  # noqa: E731
        torch.compile = functools.partial(torch.compile, backend=counting)
    return graphs


class _Run:
    """The last group gets gradients only from the third step on."""

    def __init__(self, name, policy=None, widths=(64, 512, 128, 512, 64), dtype=torch.float32, bias=True):
        torch.manual_seed(0)
        layers = [nn.Linear(*pair, bias=bias, dtype=dtype) for pair in itertools.pairwise(widths)]
        self.model = nn.ModuleList(layers)
        *early, late = self.model
        groups = [[each.weight for each in early], [each.bias for each in early if bias], late.parameters()]
        self.opt = OPTIMIZERS[name]([{"params": list(params)} for params in groups])
        if policy is not None:
            self.opt = AdaptiveOffload(self.opt, policy, self.model if "offload" in policy else None)

    def step(self, first, stop=None):
        for count in range(first, first + 1 if stop is None else stop):
            torch.manual_seed(count)
            getattr(self.opt, "train", tuple)()
            values = torch.randn(4, self.model[0].in_features).to(self.model[0].weight.dtype)
            for layer in self.model if count >= 2 else self.model[:-1]:
                values = torch.tanh(2 * layer(values))
            values.float().square().mean().backward()
            self.opt.step()
            self.opt.zero_grad()
        return self

    def state(self):
        # The unwrapped GrokAdamW has its state in its groups.
        states = {**self.opt.state}
        for group in self.opt.param_groups:
            states |= group.get("state", {})
        return [states.get(param, {}) for param in self.model.parameters()]

    def outcome(self):
        def plain(value):
            return taken_apart(value) if is_composite(value) else value

        options = [{k: g[k] for k in sorted(g.keys() - {"params", "state"})} for g in self.opt.param_groups]
        state = [{key: plain(each[key]) for key in sorted(each)} for each in self.state()]
        return {"weights": list(self.model.parameters()), "state": state, "options": options}


def _assert_all_streamed(run):
    stats, state = run.opt.stats(), [t for t in tensors_among(run.state()) if t.dim()]
    assert stats.bytes["nvme"] == sum(stats.bytes.values()) >= sum({id(t): t.nbytes for t in state}.values())
    assert (stats.held_in_place_bytes, run.opt._session.stepper.last_path) == (0, "streamed")


def one_line(name, folder, backend=None, **shape):
    """Under shifting placements, and resumed in both ways. Returns how many graphs each side compiled."""
    graphs = _compile_with(backend)
    plain, initial = _Run(name, **shape).step(0, _STEPS), weights(_Run(name, **shape).model)
    plain_graphs = len(graphs)
    assert not any(map(torch.equal, weights(plain.model), initial))
    for kinds in ({}, {"offload": "all"}):
        run = _Run(name, ON_DISK | kinds, **shape)
        for count, policy in enumerate((HALF_ON_DISK, ON_DISK, ADAPTIVE, ON_DISK)):
            run.step(count)
            if count == 0:
                _assert_all_streamed(run)
                views = run.model.state_dict()  # They keep the weights guarded when those come home.
            if count == 1:
                run.opt.save(folder / "saved", weights=False)
                torch.save(run.opt.state_dict(), folder / "state.pt")
                saved_weights = copy.deepcopy(views)
            run.opt.set_policy(policy | kinds)
        assert_identical(run.outcome(), plain.outcome(), f"{kinds}")
        for way in ("load", "load_state_dict"):
            resumed = _Run(name, ON_DISK | kinds, **shape)
            resumed.model.load_state_dict(saved_weights)
            if way == "load":
                resumed.opt.load(folder / "saved", weights=False)
            else:
                with trusting_projectors():
                    load_mapped_state(resumed.opt, torch.load(folder / "state.pt", mmap=True))
            assert resumed.opt.stats().offload_fraction == 1, way
            _assert_all_streamed(resumed.step(2, _STEPS))
            assert_identical(resumed.outcome(), plain.outcome(), f"{kinds} after {way}")
    return plain_graphs, len(graphs) - plain_graphs


def under_a_limit(name, folder, first, stop, room_bytes=None):
    """Saves at the end. Returns the rise in resident size, and a sum of each weight's bits."""
    shape = dict(widths=[512] * 49, bias=False)
    _Run(name, ON_DISK | {"offload": "all"}, **shape | {"widths": [512] * 3}).step(0, 3).opt.close()
    before = status_bytes("VmRSS")
    policy = room_bytes and {"cpu": {"limit": before + room_bytes, "reserve": 16 * MiB}, "offload": "all"}
    with peak_rise() as rise:
        run = _Run(name, policy, **shape)
        if first:
            run.opt.load(folder)
        run.step(first, stop)
        if room_bytes:
            run.opt.save(folder)
    return rise.nbytes, [int(param.detach().view(torch.int32).sum()) for param in run.model.parameters()]


def state_in_bounded_memory(name, folder):
    """The rises in resident size over a first step and over each kind of load, and the state's size."""
    _native.set_malloc_thresholds(MiB // 8, MiB)  # Far from any limit, the heap's holes are left alone.
    _Run(name, ON_DISK, widths=[512] * 3).step(0, 2)
    run, rises = _Run(name, ON_DISK, widths=[512] * 129, bias=False), []
    for param in run.model.parameters():
        param.grad = torch.ones_like(param)

    def measured(call):
        with peak_rise() as rise:
            call()
        rises.append(rise.nbytes)

    measured(run.opt.step)
    measured(lambda: torch.save(run.opt.state_dict(), folder / "state.pt"))
    measured(lambda: load_mapped_state(run.opt, torch.load(folder / "state.pt", mmap=True)))
    return rises, run.opt.stats().bytes["nvme"]


def overrides_of_single_parameters():
    """By module, by id and by position, and registered after wrapping, as Trainer does."""
    outcomes = []
    for policy in (None, ON_DISK, ON_DISK | {"master_weights": True}, ADAPTIVE | {"master_weights": True}):
        manager = bnb.GlobalOptimManager.get_instance()
        manager.initialize()
        run = _Run("bnb AdamW8bit", policy, dtype=torch.bfloat16)
        manager.register_module_override(run.model[1], "weight", {"optim_bits": 32})
        manager.override_config(run.model[2].weight, "lr", 0.5)
        manager.index2config[0, 0] = {"eps": 0.1}
        run.step(0, _STEPS)
        dtypes = [run.opt.state[layer.weight]["state1"].dtype for layer in run.model]
        assert dtypes == [torch.uint8, torch.float32, torch.uint8, torch.uint8]
        outcomes.append(run.outcome())
    assert_identical(outcomes[1], outcomes[0])
    assert_identical(outcomes[3], outcomes[2])


def weights_that_bitsandbytes_lays_out_anew():
    outcomes = []
    for policy in (None, _ALL_ON_DISK):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Conv2d(32, 32, 3) for _ in range(3))).to(memory_format=torch.channels_last)
        opt = bnb.AdamW8bit(model.parameters())
        opt = AdaptiveOffload(opt, policy, model) if policy else opt
        for _ in range(3):
            model(torch.ones(1, 32, 8, 8)).square().mean().backward()
            opt.step()
            opt.zero_grad()
        assert policy is None or opt.stats().offload_fraction == 1
        outcomes.append(weights(model))
    assert_identical(*outcomes)


def schedule_free_modes():
    name = "schedule-free AdamW"
    plain, run = _Run(name), _Run(name, _ALL_ON_DISK)
    for count in range(3):
        training = weights(plain.step(count).model)
        run.step(count).opt.eval()
        plain.opt.eval()
        assert_identical(run.outcome(), plain.outcome())
    assert not torch.equal(training[0], weights(plain.model)[0])
    _assert_all_streamed(run.step(3))

    # With masters, the run is that of an fp32 copy which is given the same gradients.
    plain, run = _Run(name), _Run(name, _ALL_ON_DISK | {"master_weights": True}, dtype=torch.bfloat16)
    plain.model.load_state_dict(run.model.state_dict())
    for _ in range(3):
        for wide, narrow in zip(plain.model.parameters(), run.model.parameters(), strict=True):
            narrow.grad = torch.randn(narrow.shape).bfloat16()
            wide.grad = narrow.grad.float()
        for opt in (plain.opt, run.opt):
            opt.train()
            opt.step()
            opt.eval()
        assert_identical([state["master_weight"] for state in run.state()], weights(plain.model))
        assert_identical(weights(run.model), [weight.bfloat16() for weight in weights(plain.model)])
    run.opt.close()
    with pytest.raises(offloadctl.OffloadError, match="closed"):
        run.opt.train()


def torchao_under_fsdp2():
    _compile_with(None)
    torch.distributed.init_process_group("gloo")
    outcomes, mesh = [], init_device_mesh("cpu", (2,))
    for policy in (None, ON_DISK):
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)), mesh=mesh)
        opt = ao.AdamW8bit(model.parameters())
        opt = AdaptiveOffload(opt, policy) if policy else opt
        for _ in range(3):
            model(torch.ones(2, 128)).square().mean().backward()
            opt.step()
            opt.zero_grad()
        outcomes.append([param.to_local() for param in model.parameters()])
    assert_identical(*outcomes)
    return opt.stats().bytes


def _trained(cls, folder, optim, resume=None):
    torch.manual_seed(0)
    sizes = dict(vocab_size=128, hidden_size=64, intermediate_size=128, num_attention_heads=1)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(128, (8, 8))]
    settings = dict(use_cpu=True, max_steps=_STEPS, save_steps=2, learning_rate=0.01, weight_decay=0.1)
    settings |= dict(per_device_train_batch_size=2, report_to=[], disable_tqdm=True, warmup_steps=1)
    settings |= dict(eval_strategy="steps", eval_steps=2, dataloader_pin_memory=False)
    if optim.startswith(("galore", "apollo")):
        settings |= dict(optim_target_modules=["mlp"], optim_args="rank=8,update_proj_gap=3")
    arguments = TrainingArguments(str(folder), optim=optim, **settings)
    trainer = cls(model, arguments, train_dataset=data, eval_dataset=data[:2])
    trainer.train(resume and str(resume / "checkpoint-2"))
    if opt := wrapper_in(trainer.optimizer):
        assert (opt.stats().offload_fraction, opt._session.stepper.last_path) == (1, "streamed")
    return weights(model)


@without_a_job_of_one
def under_trainer(optim, folder, is_launched):
    _compile_with(None)
    expected = _trained(Trainer, folder / "stock", optim)
    cls = Trainer if is_launched else functools.partial(OffloadTrainer, offload_policy=ON_DISK)
    # Its own checkpoint loses GrokAdamW's state.
    if optim != "grokadamw":
        with trusting_projectors():
            assert_identical(_trained(Trainer, folder / "again", optim, folder / "stock"), expected, "stock")
    if is_launched:
        offloadctl.enable(ON_DISK)
    assert_identical(_trained(cls, folder / "offloaded", optim), expected, "offloaded")
    for source in ["offloaded"] if optim == "grokadamw" else ["offloaded", "stock"]:
        assert_identical(_trained(cls, folder / "resumed", optim, folder / source), expected, source)


def temporaries(name, compiler):
    """The most that a step took beside its state, and the room that was planned for that."""
    if compiler == "disabled by the environment":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    elif compiler == "aot_eager":
        _compile_with(compiler)
    _native.set_malloc_thresholds(MiB // 8, MiB)
    run = _Run(name, {"placement": {"cpu": 1.0}}, widths=[1024, 1024, 8], dtype=torch.bfloat16, bias=False)
    if compiler == "off after wrapping":
        _compile_with(None)
    run.step(0, 2).model[0].weight.grad = torch.randn_like(run.model[0].weight)
    session = run.opt._session
    planned = UpdatePlan(session.inventory, session.store, (), {}).workspaces()[torch.device("cpu")]
    with peak_rise() as rise:
        for _ in range(2):  # The second renews a projection.
            run.opt.step()
    return rise.nbytes, planned.own_step_bytes
