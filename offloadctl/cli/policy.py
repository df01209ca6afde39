"""`offloadctl policy`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
import yaml
from pydantic import BaseModel

from offloadctl.analysis.files import check_destination, write_whole
from offloadctl.analysis.policy_schema import policy_schema
from offloadctl.cli import output
from offloadctl.cli.output import ExitCode, JsonOption
from offloadctl.errors import OffloadError, PolicyError
from offloadctl.policy.from_accelerate import translate_file
from offloadctl.policy.loader import load_policy
from offloadctl.policy.schema import Amount, Shares
from offloadctl.units import format_bytes

app = typer.Typer(
    help="Check policy files, print their schema, or make one from a ds_config.", no_args_is_help=True
)


@app.command()
def check(
    files: Annotated[list[Path], typer.Argument(help="Policy files, in YAML or JSON.", metavar="FILE...")],
    as_json: JsonOption = False,
) -> None:
    """Say how each file is read, or what is wrong with it. Exits with 1 if any has a mistake.

    This looks at the file alone. `offloadctl doctor --policy FILE` checks it against a machine.
    """
    verdicts, code = [], ExitCode.FINE
    for file in files:
        try:
            policy = load_policy(file)
        except PolicyError as error:
            is_readable = os.access(file, os.R_OK) and not file.is_dir()
            code = max(code, ExitCode.NO if is_readable else ExitCode.BAD_INPUT)
            output.print_error(str(error))
            verdicts.append({"file": str(file), "valid": False, "error": str(error), "policy": None})
            continue
        verdicts.append({"file": str(file), "valid": True, "error": None, "policy": policy.to_mapping()})
        if not as_json:
            output.show(f"{file} is valid")
            if len(files) == 1:
                output.show("", output.table(["key", "value", ""], _settings(policy)))
    if as_json:
        output.print_json({"valid": code == ExitCode.FINE, "files": verdicts})
    raise typer.Exit(code)


def _settings(section: BaseModel, prefix: str = "") -> Iterator[list[str]]:
    for name, value in section:
        if isinstance(value, BaseModel) and not isinstance(value, Amount | Shares):
            yield from _settings(value, f"{name}.")
        else:
            key = prefix + name
            yield [key, _spelt(key, value), "" if name in section.model_fields_set else "default"]


def _spelt(key: str, value: object) -> str:
    match value:
        case Amount(size=0) if key.endswith("limit"):
            return "off"
        case Amount(size=int(size)) if format_bytes(size).replace(" ", "") != str(value):
            return f"{value} ({format_bytes(size)})"
        case Shares():
            return ", ".join(f"{tier} {share * 100:.4g}%" for tier, share in value)
        case tuple():
            return ", ".join(map(str, value)) or ("nothing" if key == "offload" else "auto")
        case None:
            return "none" if key == "log" else "auto"
        case bool():
            return str(value).lower()
    return str(value)


@app.command()
def schema(as_json: JsonOption = True) -> None:
    """Print the JSON Schema of policy files, which gives an editor completion and checking.

    Save it, and start a policy with: # yaml-language-server: $schema=policy.schema.json
    """
    output.print_json(policy_schema())


@app.command("from-deepspeed")
def from_deepspeed(
    config: Annotated[
        Path,
        typer.Argument(help="DeepSpeed's JSON configuration, or accelerate's YAML.", metavar="DS_CONFIG"),
    ],
    policy_file: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the policy here, not to stdout."),
    ] = None,
    config_file: Annotated[
        Path | None,
        typer.Option("--config-output", metavar="FILE", help="Write here what is left for DeepSpeed."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Turn a ds_config's offload_optimizer and offload_param into a policy, and say what was dropped."""
    _check_destinations([path for path in (policy_file, config_file) if path], force)
    translation = translate_file(str(config))
    text = yaml.safe_dump(translation.policy, sort_keys=False, allow_unicode=True)
    if policy_file:
        write_whole(policy_file, text.encode())
    if config_file:
        write_whole(config_file, json.dumps(translation.config, indent=2).encode() + b"\n")
    if as_json:
        output.print_json({key: getattr(translation, key) for key in ("policy", "config", "notes")})
        return
    if not policy_file:
        print(text, end="", flush=True)
    if not translation.policy:
        output.note(
            f"{config} sets no offloading, so this is the default policy: move only what does not fit."
        )
    for line in [*translation.notes, *(f"Wrote {path}" for path in (policy_file, config_file) if path)]:
        output.note(line)


def _check_destinations(paths: list[Path], force: bool) -> None:
    if len({path.resolve() for path in paths}) < len(paths):
        raise OffloadError("--output and --config-output name the same file; give each its own")
    for path in paths:
        check_destination(path, replace=force)
