"""`offloadctl doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from offloadctl.analysis.doctor import diagnose
from offloadctl.analysis.findings import Diagnosis, Finding, TierRoom
from offloadctl.cli import output
from offloadctl.cli.output import ExitCode, JsonOption
from offloadctl.errors import OffloadError
from offloadctl.policy.loader import load_policy
from offloadctl.policy.schema import Policy
from offloadctl.units import format_bytes

_STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "problem": "bold red"}


def doctor(
    policy_file: Annotated[
        Path | None,
        typer.Option("--policy", metavar="FILE", help="Check under this policy, not the defaults."),
    ] = None,
    folders: Annotated[
        list[Path] | None,
        typer.Option("--folder", metavar="FOLDER", help="Check this swap folder instead. May be repeated."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on warnings too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check this machine for offloading, and give a fix for each problem.

    Run it where the job runs, in the same container or allocation. Exits with 1 if it finds a problem.
    """
    policy = load_policy(policy_file)
    if folders:
        policy = _with_folders(policy, folders)
    with output.progress("Examining this machine"):
        diagnosis = diagnose(policy)
    is_fine = not (diagnosis.count("problem") or (strict and diagnosis.count("warning")))
    if as_json:
        output.print_json({"ok": is_fine} | asdict(diagnosis))
    else:
        _show(diagnosis)
    raise typer.Exit(ExitCode.FINE if is_fine else ExitCode.NO)


def _with_folders(policy: Policy, folders: list[Path]) -> Policy:
    for folder in folders:
        if not folder.is_dir():
            raise OffloadError(f"--folder: there is no folder {folder}")
    changes = {"path": tuple(dict.fromkeys(folder.resolve() for folder in folders))}
    lifted = {} if policy.nvme.enabled else dict.fromkeys(policy.nvme.limits())
    nvme = policy.nvme.model_copy(update=changes | lifted)
    return policy.model_copy(update={"nvme": nvme})


def _tier_row(room: TierRoom) -> list[str]:
    reserve = "a checkpoint" if room.reserve_bytes is None else format_bytes(room.reserve_bytes)
    sizes = format_bytes(room.capacity_bytes), format_bytes(room.limit_bytes)
    return [room.name, *sizes, reserve, room.limit_source]


def _finding_row(finding: Finding) -> list[str | Text]:
    text = output.plain(finding.detail)
    if finding.fix:
        text += output.plain(f"\nFix: {finding.fix}", "bold")
    return [output.plain(finding.status, _STYLES[finding.status]), finding.topic, text]


def _show(diagnosis: Diagnosis) -> None:
    if diagnosis.tiers:
        columns = ["tier", ">capacity", ">usable now", ">reserve", "the limit that binds"]
        output.show(output.table(columns, map(_tier_row, diagnosis.tiers)), "")
    output.show(
        output.table(["", "check", "result"], map(_finding_row, diagnosis.findings)),
        "",
        ", ".join(f"{name} {version}" for name, version in diagnosis.versions.items() if version),
        "",
        ", ".join(output.counted(diagnosis.count(status), status) for status in ("problem", "warning")),
    )
