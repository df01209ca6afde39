"""Compiled code computes the same with everything offloaded, from the same graphs."""

import warnings
from contextlib import contextmanager, suppress

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from offloadctl import OffloadError
from offloadctl.tensors.registry import managed_storage
from tests.compiling import blocks
from tests.compiling.blocks import Block, Stack
from tests.long import long
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, assert_identical, mlp_loss

ALL_ON_DISK = ON_DISK | {"offload": ["optimizer", "gradients", "parameters", "activations"]}
ONE_GRAPH = {"backend": "aot_eager", "fullgraph": True}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@contextmanager
def nothing_compiled_or_said():
    with torch.compiler.set_stance("fail_on_recompile"), warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def compiled_twins(compile_, model=None, policy=ADAPTIVE, loss=mlp_loss, **options):
    """The graphs are made by a model that offloadctl has never seen."""
    twins = Twins(policy=policy, model=model or Stack(), loss=loss, pages=True)
    for each in (twins.plain_model, twins.model):
        compile_(each, **ONE_GRAPH | options)
    twins.loss(twins.plain_model, 0).backward()
    return twins


def offloaded_weights(model):
    return [bool((storage := managed_storage(p)) and storage.blocks) for p in model.parameters()]


def accumulating(model, seed):
    mlp_loss(model, -seed).backward()
    return mlp_loss(model, seed)


@pytest.mark.parametrize(
    ("compile_", "backend"),
    [
        (blocks.in_place, "inductor"),
        (blocks.wrapped, "aot_eager"),
        (blocks.forward_only, "eager"),
        (blocks.whole, "eager"),
        pytest.param(blocks.wrapped, "inductor", marks=long),
        pytest.param(blocks.whole, "inductor", marks=long),
    ],
)
def test_the_same_graphs_serve_as_tensors_come_and_go(compile_, backend):
    twins = compiled_twins(compile_, loss=accumulating, backend=backend)
    with nothing_compiled_or_said():
        for policy, are_away in ((ALL_ON_DISK, True), (HALF_ON_DISK, False), (ADAPTIVE, False)):
            twins.opt.set_policy(policy)
            twins.step(2)
            assert all(offloaded_weights(twins.model)) == are_away
        twins.opt.sleep()
        twins.step()
    twins.assert_identical()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=long)])
def test_a_graph_made_from_offloaded_weights_and_gradients_serves_a_plain_model(backend):
    twins = Twins(policy=ALL_ON_DISK, model=Stack(), pages=True)
    for model, _ in twins.runs:
        mlp_loss(model, 0).backward()
        blocks.in_place(model, backend=backend, fullgraph=True)
    assert managed_storage(twins.model.blocks[0].up.weight.grad).blocks
    mlp_loss(twins.model, 1).backward()
    with nothing_compiled_or_said():
        mlp_loss(twins.plain_model, 1).backward()
        for _, opt in twins.runs:
            opt.step()
        twins.step().assert_identical()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=long)])
@pytest.mark.parametrize("recomputes", [False, True])
def test_only_the_running_block_is_resident(backend, recomputes):
    model = Stack(blocks=12, recomputes=recomputes)
    twins, most = compiled_twins(blocks.in_place, model, ALL_ON_DISK, backend=backend), []

    def count(*_):
        most.append(sum(not managed_storage(block.up.weight).evicted for block in twins.model.blocks))

    for block in twins.model.blocks:
        block.up.bias.register_post_accumulate_grad_hook(count)
    twins.model.register_forward_hook(count)
    twins.opt._session.store.pager.prefetches = False
    with nothing_compiled_or_said():
        twins.step(2).assert_identical()
    assert twins.opt.stats().activation_bytes["nvme"] or recomputes
    assert len(most) == 26
    assert max(most) <= 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=long)])
def test_a_function_gets_its_arguments_and_its_writes_last(backend):
    halve = torch.compile(lambda weight: weight.mul_(0.5), backend=backend, fullgraph=True)
    twins = Twins(pages=True).step()
    with torch.no_grad():
        for model, _ in twins.runs:
            halve(model[2].weight)
    twins.opt.sleep()
    twins.step().assert_identical()


@long
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_frozen_weights_are_not_written_again_under_autocast(backend):
    def loss(model, seed):
        with torch.autocast("cpu", torch.bfloat16):
            return mlp_loss(model, seed)

    model = Stack()
    model.blocks.requires_grad_(False)
    twins = compiled_twins(blocks.in_place, model, ON_DISK, loss, backend=backend).step(2)
    twins.opt.flush()
    before = twins.opt.stats().disk_written_bytes
    twins.step().opt.flush()
    assert twins.opt.stats().disk_written_bytes - before < model.blocks[0].up.weight.nbytes
    twins.assert_identical()


def test_on_a_gpu(gpu):
    twins = compiled_twins(blocks.in_place, Stack().to(gpu), ALL_ON_DISK)
    with nothing_compiled_or_said():
        twins.step(2).assert_identical()
    assert all(offloaded_weights(twins.model))


@long
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_llama_that_recomputes_inside_its_graphs():
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss(model, seed):
        tokens = torch.randint(256, (2, 16), generator=torch.Generator().manual_seed(seed))
        return model(tokens, labels=tokens).loss

    def compile_(model, **options):
        model.activation_checkpointing_enable()
        for layer in model.model.layers:
            layer.compile(**options)

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, tie_word_embeddings=True, **sizes))
    twins = compiled_twins(compile_, model, ALL_ON_DISK, loss, backend="inductor")
    with nothing_compiled_or_said():
        twins.step(2).assert_identical()
    assert all(offloaded_weights(twins.model))


class BrokenBlock(Block):
    def forward(self, hidden):
        inner = self.up(self.scale(hidden))
        torch._dynamo.graph_break()
        return hidden + self.down(inner.relu())


class WithACompiledMethod(Block):
    @torch.compile(backend="eager", fullgraph=True)
    def mlp(self, hidden):
        return self.down(self.up(hidden))

    def forward(self, hidden):
        return self.mlp(self.scale(hidden))


class WithHelpers(Block):
    def __init__(self, width, inner):
        super().__init__(width, inner)
        self.gain = nn.Parameter(torch.rand(width))

    @property
    def doubled_gain(self):
        return 2 * self.gain

    def expand(self, hidden):
        return sum(self.up(part) for part in (hidden, hidden.relu()))

    @torch.compile(backend="eager", fullgraph=True)
    def mlp(self, hidden):
        return self.down(self.expand(hidden)) * self.doubled_gain

    def forward(self, hidden):
        return self.mlp(self.scale(hidden))


class WithWeightsInADict(Block):
    @staticmethod
    @torch.compile(backend="eager", fullgraph=True)
    def project(hidden, weights):
        return nn.functional.linear(hidden, weights["weight"], weights["bias"])

    def forward(self, hidden):
        return self.down(self.project(self.scale(hidden), dict(self.up.named_parameters())))


@pytest.mark.parametrize(
    ("block", "compile_"),
    [
        (BrokenBlock, blocks.in_place),
        *((block, lambda *_, **__: None) for block in (WithACompiledMethod, WithHelpers, WithWeightsInADict)),
    ],
)
def test_parts_of_blocks(block, compile_):
    twins = compiled_twins(compile_, Stack(block=block), ALL_ON_DISK, fullgraph=False, backend="eager")
    with nothing_compiled_or_said():
        twins.step(2).assert_identical()


def test_a_function_that_finds_its_model_by_itself_runs_until_the_weights_leave():
    twins = Twins(policy=ON_DISK | {"offload": ["optimizer", "gradients"]}, model=Stack(), pages=True)
    inputs = torch.ones(2, 33)
    one_pass = torch.compile(lambda: twins.model(inputs).sum().backward(), backend="eager")
    one_pass()
    with nothing_compiled_or_said():
        one_pass()
    assert managed_storage(twins.model.blocks[-1].up.weight.grad).blocks
    for _ in range(2):
        twins.plain_model(inputs).sum().backward()
    assert_identical(*([param.grad for param in model.parameters()] for model, _ in twins.runs))
    twins.opt.set_policy(ON_DISK)
    twins.step()
    torch.compiler.reset()  # Before 2.13, torch would keep the graph, whose operators the guard serves.
    with pytest.raises(Exception, match=r"torch\.compile cannot reach.*block\.compile\(\)"):
        one_pass()
    twins.step().assert_identical()


class PassingOn(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def test_a_call_that_fails_leaves_nothing_behind():
    twins = Twins(model=Stack(), pages=True).step()
    block = twins.model.blocks[0]
    compiled = torch.compile(block, backend="eager", fullgraph=True)
    with pytest.raises(TypeError):
        compiled()
    twins.step().assert_identical()
    # Under a dispatch mode nothing is compiled. From 2.13, torch raises for that, past its own clean-up.
    with suppress(RuntimeError), PassingOn():
        compiled(torch.ones(33))
    assert not managed_storage(block.up.weight).is_in_use
    twins.step().assert_identical()


def test_a_step_inside_compiled_code_with_offloaded_weights_is_refused():
    twins = Twins(model=Stack(), pages=True).step()
    step = torch.compile(lambda weight: (weight.sum(), twins.opt.step()), backend="eager")
    with pytest.raises(OffloadError, match="Compile the model's blocks"):
        step(twins.model.first.weight)
    twins.step().assert_identical()


def test_torch_still_warns_about_the_programs_own_global_hook():
    twins = Twins(model=Stack(), pages=True).step()
    compiled = torch.compile(twins.model.blocks[0], backend="eager")
    hook = nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.warns(UserWarning, match="global hooks"):
        compiled(torch.ones(33))
