"""Reads the DeepSpeed settings of accelerate's configuration as a policy."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from offloadctl.policy import values
from offloadctl.policy.document import DocumentError, line_of, parse_document
from offloadctl.policy.ds_file import mistakes_in, parse, read_text
from offloadctl.policy.from_deepspeed import Translation, notes_on_strays, translate
from offloadctl.policy.mistakes import SettingError, describe

_SECTION, _FILE = "deepspeed_config", "deepspeed_config_file"
_OWN_KEY = re.compile(rf"(^|[{{,])\s*[\"']?({_SECTION}|distributed_type|compute_environment)[\"']?\s*:", re.M)
# Accelerate's keys, and their places under a ds_config's zero_optimization.
_OFFLOAD_KEYS = {
    f"{block}_{key}": (block, key)
    for block in ("offload_optimizer", "offload_param")
    for key in ("device", "nvme_path")
}
_LAUNCH_KEYS = {"num_processes": "ranks", "num_machines": "nodes"}
_WHERE = f"offloading is set by offload_optimizer_device and offload_param_device, inside {_SECTION}"


def translate_file(name: str) -> Translation:
    """The file is a ds_config, or accelerate's configuration."""
    with mistakes_in(name):
        text = read_text(name)
        if not _OWN_KEY.search(text):
            return translate(parse(text))
        document = parse_document(text.encode())
        try:
            return _translate(document, Path(name).parent)
        except SettingError as error:
            raise DocumentError(line_of(document, error.key), error.reason, error.key) from None


def _translate(document: Any, folder: Path) -> Translation:
    if not isinstance(document, Mapping):
        raise SettingError(f"{describe(document)} is neither a ds_config nor accelerate's configuration")
    kind, section = document.get("distributed_type"), document.get(_SECTION)
    if kind is not None and values.word(kind) != "deepspeed":
        reason = f"{describe(kind)} is not DEEPSPEED, so there is nothing to translate"
        raise SettingError(reason, ("distributed_type",))
    if not isinstance(section, Mapping) or not section:
        raise SettingError("needs keys such as zero_stage, indented below it", (_SECTION,))
    try:
        if section.get(_FILE) is None or values.is_off(section[_FILE]):
            translation = _translate_section(section, values.word(document.get("mixed_precision")))
        else:
            translation = _translate_named_file(section, folder)
    except SettingError as error:
        raise error.under(_SECTION) from None
    unread = {**document, _SECTION: {key: section[key] for key in section if key not in _OFFLOAD_KEYS}}
    notes = [*translation.notes, *notes_on_strays(unread, _WHERE)]
    # Accelerate takes -1 for all that the machine has.
    counts = {name: str(document.get(key)) for key, name in _LAUNCH_KEYS.items()}
    launch = {name: int(count) for name, count in counts.items() if re.fullmatch("[1-9][0-9]{0,6}", count)}
    return replace(translation, notes=notes, launch=launch)


def _translate_named_file(section: Mapping[str, Any], folder: Path) -> Translation:
    for key in section.keys() & _OFFLOAD_KEYS:
        raise SettingError(f"accelerate refuses it beside {_FILE}; set it in that file", (key,))
    try:
        # Accelerate looks in the working directory, which is mostly the folder of its own file.
        paths = [values.read_path(section[_FILE], base) for base in (None, folder)]
    except SettingError as error:
        raise error.under(_FILE) from None
    if (path := next(filter(Path.exists, paths), None)) is None:
        reason = f"{describe(section[_FILE])} is neither in the working directory nor beside this file"
        raise SettingError(reason, (_FILE,))
    translation = translate(path)
    return replace(translation, notes=[f"The settings are those of {path}.", *translation.notes])


def _translate_section(section: Mapping[str, Any], precision: str | None) -> Translation:
    """By way of the ds_config that accelerate makes of it."""
    try:
        stage = values.read_choice(section.get("zero_stage") or "2", ("0", "1", "2", "3"))
    except SettingError as error:
        raise error.under("zero_stage") from None
    zero: dict[str, Any] = {"stage": int(stage)}
    for name, (block, key) in _OFFLOAD_KEYS.items():
        # Accelerate writes "none" for a path that was not given.
        if (value := section.get(name)) is not None and not (key == "nvme_path" and values.is_off(value)):
            zero.setdefault(block, {})[key] = value
    if values.word(section.get("zero3_save_16bit_model")) == "on":
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    config: dict[str, Any] = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
    for name, number in (("gradient_accumulation_steps", int), ("gradient_clipping", float)):
        config[name] = "auto"
        with suppress(TypeError, ValueError):
            config[name] = number(section.get(name))  # type: ignore[arg-type]
    if precision in ("fp16", "bf16"):
        config[precision] = {"enabled": True}
    try:
        return translate(config | {"zero_optimization": zero})
    except SettingError as error:
        raise SettingError(error.reason, ("_".join(map(str, error.key[1:])),)) from None
