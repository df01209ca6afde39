"""Reads the offload blocks of a DeepSpeed configuration as a policy."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offloadctl import units
from offloadctl.errors import PolicyError
from offloadctl.policy import values
from offloadctl.policy.ds_file import mistakes_in, parse, read_text
from offloadctl.policy.loader import PolicySource, load_policy
from offloadctl.policy.mistakes import SettingError, closest, describe, shorten
from offloadctl.policy.schema import Policy

_ZERO = "zero_optimization"
_STATE, _PARAMS = "offload_optimizer", "offload_param"
_KINDS = {_STATE: "optimizer", _PARAMS: "parameters"}
_OLD_SWITCHES = {_STATE: ("cpu_offload",), _PARAMS: ("cpu_offload_param", "cpu_offload_params")}
_DEVICES = ("none", "cpu", "nvme", "auto")
_READ = {_STATE: ("device", "nvme_path", "ratio"), _PARAMS: ("device", "nvme_path")}
_LIKE_AN_OFFLOAD_KEY = re.compile(r"off?[-_ ]?load|nvme|^device$", re.IGNORECASE)
_WHERE = f"offloading is set in the blocks {_STATE} and {_PARAMS}, inside {_ZERO}"
_OWN_BUFFERS = "offloadctl sizes, pins and overlaps its own buffers"
_DROPPED = {
    _STATE: dict.fromkeys(("pin_memory", "buffer_count", "pipeline_read", "pipeline_write"), _OWN_BUFFERS)
    | {"fast_init": "offloadctl always creates state block by block"}
    | dict.fromkeys(("super_offload", "cpuadam_cores_perc"), "SuperOffload is off"),
    _PARAMS: dict.fromkeys(("pin_memory", "buffer_count", "buffer_size"), _OWN_BUFFERS)
    | {"max_in_cpu": "to keep in RAM what fits, write device auto and give the policy a cpu.limit"},
}


@dataclass(frozen=True)
class Translation:
    policy: dict[str, Any]
    """What `load_policy` accepts."""
    config: dict[str, Any]
    """What DeepSpeed should get."""
    notes: list[str]
    """A sentence for each offload setting that was dropped or left to DeepSpeed."""
    launch: dict[str, int] = field(default_factory=dict)
    """The `ranks` and `nodes`, as far as accelerate's configuration gives them."""

    def merged_with(self, policy: PolicySource, has_gpu: bool) -> Policy:
        """The keys that `policy` sets replace the translation's, which gets a note for each."""
        from_config, given = dict(self.policy), load_policy(policy).to_mapping()
        shares = from_config.get("placement")
        if not has_gpu and isinstance(shares, dict) and "gpu" in shares:
            # What a ratio leaves on the accelerator is in RAM here.
            on_disk = units.parse_share(str(shares.get("nvme", 0)))
            from_config["placement"] = {"cpu": float(1 - on_disk), "nvme": float(on_disk)}
        if isinstance(given.get("nvme"), dict) and "path" in from_config.get("nvme", ()):
            given["nvme"] = from_config["nvme"] | given["nvme"]
        if "placement" in given and "path" not in from_config.get("nvme", ()):
            from_config.pop("nvme", None)  # The disk was off only as part of the placement that is replaced.
        for key, value in from_config.items():
            if given.get(key, value) != value:
                self.notes.append(f"the policy's `{key}` replaces that of the offload blocks.")
        return load_policy(from_config | given)


@dataclass(frozen=True)
class _Block:
    name: str
    settings: dict[str, Any]
    device: str
    ratio: float | None
    """None is auto."""

    @property
    def is_adaptive(self) -> bool:
        return self.device == "auto" or self.ratio is None


def translate(config: Mapping[str, Any] | str | os.PathLike[str]) -> Translation:
    """Splits a ds_config, or its file, into a policy and the rest. What cannot work is a PolicyError."""
    if isinstance(config, Mapping):
        return _translate(copy.deepcopy(dict(config)))
    if not isinstance(config, str | os.PathLike):
        raise PolicyError(f"{describe(config)} is not a ds_config; pass a JSON file's path or a mapping")
    name = os.fsdecode(config)
    with mistakes_in(name):
        return _translate(parse(read_text(name)))


def _translate(config: dict[str, Any]) -> Translation:
    config["zero_allow_untested_optimizer"] = True
    if _is_on(config, "compile", "deepcompile"):
        raise SettingError(
            "reads tensors by address, so none may move; turn it off", ("compile", "deepcompile")
        )
    _refuse_16_bit_masters(config)
    zero = config.get(_ZERO, False)
    if isinstance(zero, bool):
        return Translation({}, config, list(notes_on_strays(config, _WHERE)))
    if not isinstance(zero, Mapping):
        raise SettingError(f'{describe(zero)} is not understood; write {{"stage": 2}} or the like', (_ZERO,))
    zero = config[_ZERO] = dict(zero)
    notes: list[str] = []
    try:
        _refuse_other_offloaders(zero)
        blocks = {name: block for name in _KINDS if (block := _take_block(zero, name, notes))}
        _divide_parameters(zero, blocks, notes)
        policy = _policy(list(blocks.values()), notes)
    except SettingError as error:
        raise error.under(_ZERO) from None
    if zero.pop("cpu_offload_use_pin_memory", None) is not None:
        notes.append(f"cpu_offload_use_pin_memory is dropped: {_OWN_BUFFERS}.")
    notes += notes_on_strays(config | {_ZERO: {key: zero[key] for key in zero if key not in _KINDS}}, _WHERE)
    if "aio" in config:
        notes.append("aio is left to DeepSpeed, and does not affect offloadctl's disk transfers.")
    return Translation(load_policy(policy).to_mapping(), config, notes)


def notes_on_strays(section: Mapping[str, Any], advice: str, path: str = "") -> Iterator[str]:
    """For the keys that look like offload settings, in what is left once the real ones are taken out."""
    for key, value in section.items():
        name = path + shorten(str(key))
        if name == "compile":  # Its own offload keys act only with deepcompile, which is refused.
            continue
        if _LIKE_AN_OFFLOAD_KEY.search(str(key)):
            yield f"{name} is not read, since it is misplaced or misspelt: {advice}."
        elif isinstance(value, Mapping):
            yield from notes_on_strays(value, advice, f"{name}.")


def _refuse_other_offloaders(zero: Mapping[str, Any]) -> None:
    reason = "runs DeepSpeed's own CPU optimizer, which offloadctl replaces; remove it"
    for key in ("zenflow", "reflow"):
        if zero.get(key) not in (None, "auto"):
            raise SettingError(reason, (key,))
    if _is_on(zero, _STATE, "super_offload"):
        raise SettingError(reason, (_STATE, "super_offload"))


def _refuse_16_bit_masters(config: Mapping[str, Any]) -> None:
    for precision in ("fp16", "bf16"):
        key = f"{precision}_master_weights_and_grads"
        if _is_on(config, precision, key) and not _is_on(config, precision, "bf16_optimizer_states"):
            raise SettingError("works only with DeepSpeed's own CPU optimizer; remove it", (precision, key))


def _is_on(config: Mapping[str, Any], section: str, key: str) -> bool:
    return isinstance(block := config.get(section), Mapping) and values.word(block.get(key)) == "on"


def _take_block(zero: dict[str, Any], name: str, notes: list[str]) -> _Block | None:
    settings = zero.pop(name, None)
    for switch in [switch for switch in _OLD_SWITCHES[name] if switch in zero]:
        if values.word(zero.pop(switch)) != "on":
            notes.append(f"{switch} is obsolete and not true, so it is dropped.")
        elif settings is not None:
            raise SettingError(f"says the same as {name}; keep one", (switch,))
        else:
            settings = {"device": "cpu"}
            notes.append(f'{switch} is obsolete, and is read as {name} with the device "cpu".')
    if settings is None:
        return None
    if settings == "auto":
        settings = {"device": "auto"}
    if not isinstance(settings, Mapping):
        raise SettingError(f'{describe(settings)} is not understood; write {{"device": "cpu"}}', (name,))
    known = [*_READ[name], *_DROPPED[name]]
    for key in settings:
        if key not in known:
            match = closest(str(key), known)
            advice = f"did you mean `{match}`?" if match else f"the keys here are {', '.join(known)}"
            raise SettingError(f"unknown key; {advice}", (name, str(key)))
    return _Block(name, dict(settings), _device(name, settings), _ratio(name, settings))


def _device(name: str, settings: Mapping[str, Any]) -> str:
    try:
        return values.read_choice(settings.get("device") or "none", _DEVICES)
    except SettingError as error:
        raise error.under("device").under(name) from None


def _ratio(name: str, settings: Mapping[str, Any]) -> float | None:
    ratio = settings.get("ratio", 1)
    if ratio == "auto":
        return None
    # DeepSpeed takes the number as text too, which is how templates often write it.
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(ratio, bool) and 0 <= float(ratio) <= 1:
            return float(ratio)
    raise SettingError(f'{describe(ratio)} is not a number from 0 to 1, or "auto"', (name, "ratio"))


def _divide_parameters(zero: dict[str, Any], blocks: dict[str, _Block], notes: list[str]) -> None:
    """A policy has one placement, so parameters that are to lie apart from the state are not its business."""
    state, params = blocks.get(_STATE), blocks.get(_PARAMS)
    if params is None or params.device == "none":
        return
    if zero.get("stage") not in (3, "3", "auto"):
        notes.append(f"{_PARAMS} is dropped: parameters move only under ZeRO stage 3, as in DeepSpeed.")
        del blocks[_PARAMS]
        return
    if state is None or state.device == "none" or state.is_adaptive or params.is_adaptive:
        return
    if (state.device, state.ratio) == (params.device, 1):
        return
    if params.device == "nvme":
        raise SettingError(
            f"parameters cannot all go to the disk while optimizer state stays above it; give {_STATE} "
            'the device "nvme" and no ratio, or write "auto" here',
            (_PARAMS, "device"),
        )
    zero[_PARAMS] = blocks.pop(_PARAMS).settings
    notes.append(f"{_PARAMS} is left to DeepSpeed, which keeps the parameters in RAM.")


def _policy(blocks: list[_Block], notes: list[str]) -> dict[str, Any]:
    moving = [block for block in blocks if block.device != "none"]
    for block in blocks:
        notes += _notes_on(block)
    if not moving:
        # Saying nothing of a kind leaves it free to move. Parameters never leave before the state does.
        if not blocks:
            return {}
        return {"offload": [] if any(block.name == _STATE for block in blocks) else ["optimizer"]}
    policy: dict[str, Any] = {"offload": [_KINDS[block.name] for block in moving]}
    if any(block.is_adaptive for block in moving):
        policy["placement"] = "adaptive"
        notes += [
            f'{block.name} is placed adaptively too, since the other block says "auto".'
            for block in moving
            if not block.is_adaptive
        ]
    else:
        ratio = moving[0].ratio or 0.0
        shares = {"gpu": round(1 - ratio, 12), moving[0].device: ratio}
        policy["placement"] = {tier: units.spell_share(share) for tier, share in shares.items() if share}
    if all(block.device == "cpu" for block in moving):
        policy["nvme"] = "off"
    elif folders := {folder for block in moving if block.device != "cpu" and (folder := _folder(block))}:
        policy["nvme"] = {"path": [values.spell_path(folder) for folder in sorted(folders)]}
    return policy


def _folder(block: _Block) -> Path | None:
    path = block.settings.get("nvme_path")
    if path is None or values.word(path) in ("none", "auto"):
        return None
    try:
        return Path(os.path.realpath(values.read_path(path, None)))
    except SettingError as error:
        raise error.under("nvme_path").under(block.name) from None


def _notes_on(block: _Block) -> list[str]:
    if block.device == "none":
        return [f'{block.name} has the device "none", so that stays in place; "auto" would let it move.']
    reasons = _DROPPED[block.name]
    if block.device == "cpu":
        reasons = reasons | {"nvme_path": 'the device is "cpu"'}
    return [f"{block.name}.{key} is dropped: {reasons[key]}." for key in block.settings if key in reasons]
