"""Who is asking a guarded tensor for its address, which says for how long they need it."""

import sys
from collections.abc import Iterator
from enum import IntEnum
from types import FrameType

import torch

from offloadctl.errors import OffloadError
from offloadctl.policy.placement import Kind

# They read, and launch no kernel.
_SAVERS = (
    *("safetensors", "huggingface_hub.serialization", "torch.distributed.checkpoint", "torch.serialization"),
    *("transformers.modeling_utils", "transformers.pytorch_utils", "accelerate.utils", "peft.peft_model"),
)
_GO_BETWEENS = ("offloadctl.tensors", "torch._tensor", "torch.storage")
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Loan(IntEnum):
    """How long a bare address stays valid. Nothing can track one, so its storage stays until then."""

    NONE = 0
    LAUNCH = 1
    """Until the next module is called, or the next gradient is ready."""
    MODULE = 2
    """Until the module that owns the weight returns."""
    STEP = 3


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _modules() -> Iterator[str]:
    return (frame.f_globals.get("__name__", "") for frame in _frames())


def is_compiler() -> bool:
    """Whether torch.compile is inspecting tensors. An export does too, but its graph calls operators."""
    is_compiling = torch._guards.CompileContext.try_get() is not None
    return is_compiling and not any(name.startswith("torch.export") for name in _modules())


def require_no_use_by_compiler() -> None:
    """It also describes the gradient and the base of each tensor that it uses, which reads no memory."""
    if sum(frame.f_code.co_name == "describe_tensor" for frame in _frames()) < 2:
        raise OffloadError(
            "torch.compile cannot reach this offloaded tensor. Compiled code gets the weights of the module "
            "that is compiled, and the tensors among its arguments. Compile the model's blocks, as in `for "
            "block in blocks: block.compile()`; or pass the tensor as an argument; or leave its kind out of "
            "the policy's `offload`."
        )


def _caller() -> str:
    return next((name for name in _modules() if not name.startswith(_GO_BETWEENS)), "")


def is_saver() -> bool:
    return _caller().startswith(_SAVERS)


def is_safetensors() -> bool:
    return _caller().startswith("safetensors")


def is_within_a_save() -> bool:
    """Of a kind that converts weights, and keeps all the results until they are written."""
    return is_safetensors() or any(frame.f_code.co_name == "save_pretrained" for frame in _frames())


def loan_for(kind: Kind) -> Loan:
    """A pass that holds every weight that its kernels have used would not fit."""
    is_in_pass = kind != Kind.OPTIMIZER and (
        torch._C._current_graph_task_id() != -1 or any(frame.f_code is _MODULE_CALL for frame in _frames())
    )
    return Loan.LAUNCH if is_in_pass else Loan.STEP
