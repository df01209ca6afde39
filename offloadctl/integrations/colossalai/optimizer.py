"""Gemini's optimizer around an `AdaptiveOffload`. It still scales the loss and measures the norm."""

from collections import defaultdict
from typing import Any

import torch
from colossalai.accelerator import get_accelerator
from colossalai.zero import GeminiDDP, GeminiOptimizer
from colossalai.zero.gemini import gemini_optimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from offloadctl.checkpoint.builder import building
from offloadctl.control.stats import Stats
from offloadctl.errors import CheckpointError
from offloadctl.integrations.colossalai.shards import cut_into_pieces, release_gathered
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.loader import PolicySource
from offloadctl.policy.schema import Policy
from offloadctl.update.inner import replaced

OWN_KEY = "gemini"
# These suit the optimizer that saved, and Gemini makes some of them up.
_KERNEL_OPTIONS = ("params", "foreach", "fused", "capturable", "differentiable", "bias_correction", "step")


class OffloadGeminiOptimizer(GeminiOptimizer):
    optim: AdaptiveOffload

    def __init__(self, optimizer: Optimizer, module: GeminiDDP, policy: Policy, **options: Any) -> None:
        with replaced(gemini_optimizer, _AVAIL_OPTIM_LIST={type(optimizer)}):
            super().__init__(optimizer, module, **options)
        # The norm is summed in this order, which in a set differs from run to run.
        self.chunk16_set: list[Any] = sorted(self.chunk16_set, key=lambda chunk: chunk.count_id)
        self._placement = module.gemini_manager.placement_policy
        self._placement.has_optimizer = True
        self._pieces = self._cut_chunks(policy)
        self.optim = AdaptiveOffload(optimizer, policy, model=self._pieces)
        # The weights belong in `save_model`'s checkpoint alone.
        self.optim._session.model = None
        self.optim._session.recognise(module.module)
        self.optim.register_state_dict_post_hook(self._add_own_state)
        self.optim.register_load_state_dict_pre_hook(self._load_own_state)
        module.register_forward_pre_hook(self._placement.before_forward)
        module.register_load_state_dict_pre_hook(release_gathered)

    def _cut_chunks(self, policy: Policy) -> nn.ParameterList:
        stepped = {self.id_to_real_params[at]: piece for at, piece in self.id_to_fake_params.items()}
        pieces = nn.ParameterList()
        nbytes = sum(int(chunk.shard_mem) for chunk in self.chunk16_set)
        with building(policy, get_accelerator().get_current_device(), nbytes):
            for chunk in self.chunk16_set:
                if not chunk.keep_gathered:
                    cut_into_pieces(chunk, stepped, self._placement, pieces)
        for piece, chunk in self.param_to_chunk16.items():
            if chunk.keep_gathered:
                piece.data = chunk.payload[slice(*self.param_to_range[piece])]
        return pieces

    def backward(self, loss: Tensor) -> None:
        with replaced(self._placement, is_in_backward=True):
            super().backward(loss)
        self._placement.take_gradients()

    def _set_grad_ptr(self) -> None:
        self._placement.take_gradients()
        for piece, chunk in self.param_to_chunk16.items():
            if chunk.keep_gathered:
                piece.grad = chunk.grad_chunk.payload[slice(*self.param_to_range[piece])]

    def _register_states_(self) -> None:
        """Gemini would count the state as being on the device for good."""

    def step(self, *args: Any, **kwargs: Any) -> Any:
        release_gathered(self.module)
        result = super().step(*args, **kwargs)
        self.optim.zero_grad()
        self._pieces.zero_grad()
        # Gemini forgets this when it skips a step, and would add to the overflowed gradients for ever.
        self.chunk_manager.accumulating_grads = False
        self.optim._session.release_freed_ram()  # The gradients have just left holes in it.
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """As under Gemini, gradients last until the step."""
        self.mix_precision_mixin.pre_zero_grad()

    def stats(self) -> Stats:
        return self.optim.stats()

    def set_policy(self, policy: PolicySource) -> None:
        self.optim.set_policy(policy)

    def close(self, discard: bool = False) -> None:
        self.optim.close(discard)

    def division(self) -> dict[str, Any]:
        """This rank's part. A range is a piece's parameter, where in that it starts, and its length."""
        ids = [group["params"] for group in self.param_groups_backup]
        return {
            "sizes": [[self.id_to_real_params[at].numel() for at in group] for group in ids],
            "tp_rank": self.tp_rank,
            "ranges": [[at, *map(int, self.get_offsets(at)[1:])] for at in self.id_to_fake_params],
        }

    def _loss_scale(self) -> list[float] | None:
        if (scaler := getattr(self.mix_precision_mixin, "grad_scaler", None)) is None:
            return None
        return [scaler.scale.item(), scaler._growth_step, scaler._hysteresis_step]

    def _restore_loss_scale(self, saved: list[float] | None) -> None:
        if saved and (scaler := getattr(self.mix_precision_mixin, "grad_scaler", None)) is not None:
            scaler._scale = torch.full_like(scaler.scale, saved[0])
            scaler._growth_step, scaler._hysteresis_step = saved[1:]

    def _add_own_state(self, _optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        state_dict[OWN_KEY] = {"division": self.division(), "loss_scale": self._loss_scale()}

    def _load_own_state(self, _optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if own := state_dict.get(OWN_KEY):
            if own["division"] != self.division():
                raise CheckpointError("It holds another rank's part of the parameters.")
            self._restore_loss_scale(own["loss_scale"])

    # The rest serves Gemini's own format, in which each parameter's state is whole.

    def state_dict(self, only_rank_0: bool = True) -> dict[str, Any]:
        return {**super().state_dict(only_rank_0), "loss_scale": self._loss_scale()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._restore_loss_scale(state_dict.get("loss_scale"))

    def pack_optimizer_states_to_tensor(self, param_id: int, state_names: list[str]) -> Tensor:
        """In RAM: it is pickled next, and every rank would unpickle it onto this rank's GPU."""
        state = self.optim.state[self.id_to_fake_params[param_id]]
        return torch.cat([torch.as_tensor(state[name]).reshape(-1).float().cpu() for name in state_names])

    def load_param_groups(self, saved_param_groups: list[dict[str, Any]]) -> None:
        ids = [group["params"] for group in self.param_groups_backup]
        if [group["params"] for group in saved_param_groups] != ids:
            raise CheckpointError("The checkpoint's parameter groups are not this optimizer's.")
        groups = [
            own
            | {key: value for key, value in saved.items() if key not in _KERNEL_OPTIONS}
            | {"params": [at for at in saved["params"] if at in self.id_to_fake_params]}
            for own, saved in zip(self.param_groups, saved_param_groups, strict=True)
        ]
        self._incoming: dict[str, Any] = {"state": {}, "param_groups": groups}
        # FusedAdam counts steps by group.
        self._group_steps = {at: g["step"] for g in saved_param_groups if "step" in g for at in g["params"]}

    def load_single_param_states(self, param_id: int, saved_states: dict[str, Any]) -> None:
        numel = self.params_info["id2shape"][param_id].numel()
        if any(key != "step" and value.numel() != numel for key, value in saved_states.items()):
            raise CheckpointError(f"The checkpoint's state of parameter {param_id} has another size.")
        with replaced(self.optim.optimizer, state=defaultdict(dict)):
            super().load_single_param_states(param_id, saved_states)
            state = self.optim.state[self.id_to_fake_params[param_id]]
        if state:
            counted = {"step": self._group_steps[param_id]} if param_id in self._group_steps else {}
            in_ram = {
                key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()
            }
            self._incoming["state"][param_id] = counted | in_ram

    def optimizer_loading_epilogue(self) -> None:
        incoming, self._incoming = self._incoming, {}
        self.optim.load_state_dict(incoming)
