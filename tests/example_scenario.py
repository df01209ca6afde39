"""Runs examples/finetune.py in a fork that has its imports, which take longer than a tiny model's run."""

import os
import runpy
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel  # noqa: F401

EXAMPLE = Path(__file__).parent.parent / "examples" / "finetune.py"


def run_example(args, folder):
    """Returns the exit status, the output and the errors."""
    os.chdir(folder)
    sys.argv, status = [str(EXAMPLE), *map(str, args)], 0
    sys.path.insert(0, str(EXAMPLE.parent))
    outputs = {sys.stdout: folder / "stdout", sys.stderr: folder / "stderr"}
    for stream, path in outputs.items():
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    try:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    except SystemExit as ending:
        print(ending.code, file=sys.stderr)
        status = 1
    for stream in outputs:
        stream.flush()
    return status, *(path.read_text() for path in outputs.values())
