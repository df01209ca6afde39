"""Whoever takes an offloaded tensor's address gets the right bytes or an error, and loses no write."""

import copy
import ctypes
import io
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

from offloadctl import AdaptiveOffload, OffloadError
from offloadctl.tensors import aliases
from tests.simulated_gpu import build
from tests.training import ON_DISK, Twins, assert_identical, mlp, mlp_loss

REFUSAL = r"offloadctl has offloaded this tensor.*Call tensor\.data_ptr\(\) first"


@pytest.fixture(scope="module")
def kernel():
    includes = ["-isystem", str(build.TORCH / "include"), "-isystem", sysconfig.get_path("include")]
    folder, links = Path(__file__).parent / "extension", [f"-L{build.TORCH / 'lib'}", "-lc10"]
    library = ctypes.PyDLL(build.library(f"extension-{torch.__version__}", folder, includes, links))

    def call(name, tensor):
        function = library[name]
        function.restype = ctypes.c_double
        return function(ctypes.c_void_p(tensor._cdata))

    return call


@pytest.fixture
def twins():
    return Twins(pages=True).step(2)


KINDS = {
    "weight": lambda model, opt: model[2].weight,
    "gradient": lambda model, opt: model[2].weight.grad,
    "state": lambda model, opt: opt.state[model[2].weight]["exp_avg"],
    "state dict": lambda model, opt: model.state_dict()["2.weight"],
}
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has dropped it")
kinds = pytest.mark.parametrize("pick", KINDS.values(), ids=KINDS)


@kinds
@pytest.mark.parametrize("name", ["last", "halve_last"])
@pytest.mark.parametrize("is_visiting", [False, True], ids=["evicted", "just fetched"])
def test_an_extension_is_refused_until_it_follows_the_advice(pick, name, is_visiting, kernel, twins):
    tensor = pick(twins.model, twins.opt)
    if is_visiting:
        tensor.sum()
    with pytest.raises(RuntimeError, match=REFUSAL):
        kernel(name, tensor)
    tensor.data_ptr()
    assert kernel(name, tensor) == kernel(name, pick(twins.plain_model, twins.plain))
    for _, opt in twins.runs:
        opt.step()
    assert twins.opt.stats().offload_fraction == 1
    twins.assert_identical()


@kinds
def test_an_address_is_valid_until_the_step(pick, twins):
    for model, opt in twins.runs:
        address = pick(model, opt).data_ptr()
        for seed in range(2):
            ctypes.memset(address + 4000 * seed, 0, 4000)
            mlp_loss(model, seed).backward()
        opt.step()
    assert twins.opt.stats().offload_fraction == 1
    twins.assert_identical()


class Layer(nn.Module):
    """Has a kernel for its own weight, and calls another module before it."""

    def __init__(self, kernel, name):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(300, 300) / 20)
        self.inner = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
        self.call = lambda weight: kernel(name, weight)

    def forward(self, inputs):
        return self.inner(inputs @ self.weight) + self.call(self.weight)


@pytest.mark.parametrize("autocasts", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("name", ["last", "halve_last"])
def test_a_layer_may_read_and_write_its_own_weight(name, autocasts, kernel):
    def loss(model, seed):
        with torch.autocast("cpu", enabled=autocasts):
            return mlp_loss(model, seed)

    model = nn.Sequential(nn.Linear(33, 300), *(Layer(kernel, name) for _ in range(3)))
    twins = Twins(model=model, loss=loss, pages=True).step(3)
    assert twins.opt.stats().offload_fraction == 1
    twins.assert_identical()


@pytest.mark.parametrize("autocasts", [False, True], ids=["fp32", "autocast"])
def test_a_layer_that_only_reads_writes_nothing_back(autocasts, kernel):
    model = nn.Sequential(nn.Linear(33, 300), *(Layer(kernel, "last") for _ in range(3)))
    twins = Twins(model=model, pages=True).step(2)
    before = twins.opt.stats().disk_written_bytes
    with torch.no_grad(), torch.autocast("cpu", enabled=autocasts):
        mlp_loss(twins.model, 0)
    assert twins.opt.stats().disk_written_bytes == before


def raw_product(kernel):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs, weight):
            context.save_for_backward(weight)
            return inputs * kernel("last", weight)

        @staticmethod
        def backward(context, grad):
            (weight,) = context.saved_tensors
            return grad * kernel("last", weight), torch.full_like(weight, grad.sum().item())

    return Product.apply


class TwoKernels(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.rand(300, 300) + 0.5) for _ in range(2))
        self.product = product

    def forward(self, inputs):
        hidden = self.product(self.product(inputs["hidden"], self.first), self.second)
        return {"hidden": hidden.view(-1) + 1}


def test_a_layer_finds_its_weights_in_each_of_its_backward_kernels(kernel):
    def loss(model, _seed):
        return model({"hidden": torch.ones(3, requires_grad=True)})["hidden"].sum()

    model = nn.Sequential(*(TwoKernels(raw_product(kernel)) for _ in range(3)))
    Twins(model=model, loss=loss, pages=True).step(3).assert_identical()


EXPORTS = {
    "numpy": lambda t: t.numpy(),
    "asarray": np.asarray,
    "from_dlpack": torch.from_dlpack,
    "to_dlpack by name": lambda t: torch.from_dlpack(to_dlpack(t)),
}


@kinds
@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_an_export_shares_the_memory_for_as_long_as_it_lives(export, pick, twins):
    exports = [export(pick(model, opt).detach()) for model, opt in twins.runs]
    for _ in range(2):
        for each, (_, opt) in zip(exports, twins.runs, strict=True):
            each[5] = 0.25
            opt.step()
    assert_identical(*map(torch.as_tensor, exports))
    del exports, each
    assert twins.step().opt.stats().offload_fraction == 1
    twins.assert_identical()


def test_memory_under_an_array_cannot_be_resized(twins):
    weight = twins.model[2].weight.detach()
    array = weight.numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        weight.untyped_storage().resize_(0)
    assert_identical(torch.from_numpy(array), twins.plain_model[2].weight)


def test_a_weight_on_a_memmap_goes_on_sharing_it(tmp_path):
    model = mlp()
    np.save(tmp_path / "weight.npy", model[2].weight.detach().numpy())
    array = np.load(tmp_path / "weight.npy", mmap_mode="c")
    model[2].weight.data = torch.from_numpy(array)
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), ON_DISK, model)
    mlp_loss(model, 0).backward()
    opt.step()
    assert_identical(torch.from_numpy(array), model[2].weight)


def test_arrays_that_are_dropped_hold_nothing(twins):
    weights = twins.model.state_dict()
    tensors = [*weights.values(), *(state["exp_avg"] for state in twins.opt.state.values())]
    for tensor in tensors:
        tensor.numpy().sum()
    stats = twins.opt.stats()
    assert stats.held_in_place_bytes == 0
    assert stats.offload_fraction > 0.7  # The last few have not left yet.


def saved_script(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("carry", [saved_script, copy.deepcopy])
@pytest.mark.parametrize(
    "make", [lambda model: torch.jit.script(model), lambda model: torch.jit.trace(model, torch.ones(1, 33))]
)
def test_torchscript_carries_the_weights(make, carry, twins):
    assert_identical(carry(make(twins.model)).state_dict(), twins.plain_model.state_dict())


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_offloaded_constant_of_a_script_is_refused(twins):
    with pytest.raises(OffloadError, match="constant of its graph"):
        saved_script(torch.jit.freeze(torch.jit.script(twins.model.eval())))
    frozen = saved_script(torch.jit.freeze(torch.jit.script(copy.deepcopy(twins.model))))
    assert_identical(frozen(torch.ones(1, 33)), twins.plain_model(torch.ones(1, 33)).detach())


def test_the_profiler_sees_shapes_and_an_extension_still_cannot_write(kernel, twins, capfd):
    with torch.profiler.profile(record_shapes=True) as profiler:
        twins.step()
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            kernel("halve_last", twins.model[2].weight)
    shapes = [event.input_shapes for event in profiler.events() if event.name == "aten::linear"]
    assert shapes.count([[4, 301], [257, 301], [257]]) >= 2
    assert "Exception" not in capfd.readouterr().err
    with pytest.raises(RuntimeError, match=REFUSAL):
        kernel("last", twins.model[2].weight)


def test_a_capsule_from_before_wrapping_holds_its_weight():
    twins = Twins(policy=None, model=mlp(), pages=True)
    capsule = to_dlpack(twins.model[2].weight)
    twins.opt.set_policy(ON_DISK)
    twins.step(2)
    assert aliases.storage_of(twins.model[0].weight).nbytes() == 0
    assert aliases.storage_of(twins.model[2].weight).nbytes() > 0
    assert_identical(torch.from_dlpack(capsule), twins.plain_model[2].weight)
