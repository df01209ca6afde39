"""examples/finetune.py as a user runs it, on a tiny GPT-2 that is built here."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training import assert_identical

ROOT = Path(__file__).parent.parent
STEPS = 8
TEXT = "".join(f"Le café numéro {number} est fermé.\n" for number in range(100))


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    # Here, so that `make gpu-check` can collect this module without them.
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    folder = tmp_path_factory.mktemp("gpt2")
    vocabulary = {
        token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])
    }
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


@pytest.fixture
def settings(model_folder):
    return ["--model", model_folder, "--steps", str(STEPS), "--seq-len", "32", "--lr", "3e-3"]


@pytest.fixture
def run(settings, tmp_path, run_forked):
    from tests.example_scenario import run_example

    return lambda *args: run_forked(run_example, args=[*settings, *args], folder=tmp_path)


@pytest.fixture
def start(settings, tmp_path):
    children = []

    def start(*args):
        child = subprocess.Popen(
            [sys.executable, ROOT / "examples" / "finetune.py", *settings, *args],
            cwd=tmp_path,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        children.append(child)
        return child

    yield start
    for child in children:
        with child:
            child.kill()


def ended(child):
    output, errors = child.communicate(timeout=300)
    return child.returncode, output, errors


def output_of(ending):
    status, output, errors = ending
    assert status == 0, errors
    return output


def complaint_of(ending):
    status, _, errors = ending
    assert status > 0
    # transformers imports torchao where it is installed, which complains of a torch that is not its own.
    errors = "".join(line for line in errors.splitlines(True) if not re.search(r"torchao|_pytree\.py", line))
    assert len(errors.splitlines()) == 1, errors
    return errors


def step_rows(output):
    return [
        re.split(r"\s{2,}", line.strip()) for line in output.splitlines() if re.match(r" *\d+/\d+ ", line)
    ]


def test_training_on_disk_learns_exactly_what_plain_adamw_does(run, model_folder, tmp_path):
    from transformers import GPT2LMHeadModel

    # The same text, so equal losses also show that the byte-order mark and CRLF are not trained on.
    (tmp_path / "unix.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    policy = ROOT / "configs" / "all-nvme.yaml"
    plain = output_of(run("--text", "unix.txt", "--batch-size", "2", "--output", "plain", "--plain"))
    tuned = output_of(
        run("--text", "windows.txt", "--batch-size", "2", "--output", "tuned", "--policy", policy)
    )

    assert len(step_rows(tuned)) == STEPS
    assert [row[:2] for row in step_rows(tuned)] == [row[:2] for row in step_rows(plain)]
    assert {row[5] for row in step_rows(tuned)} == {"100%"}
    assert {row[5] for row in step_rows(plain)} == {"-"}
    assert re.search(r"Disk engine +(io_uring|threads)", tuned)
    before, after = re.search(r"Held-out loss +(\S+) before, (\S+) after", tuned).groups()
    assert float(after) < float(before)

    folders = model_folder, tmp_path / "plain", tmp_path / "tuned"
    initial, expected, actual = (GPT2LMHeadModel.from_pretrained(folder).state_dict() for folder in folders)
    assert_identical(actual, expected)
    assert not torch.equal(actual["lm_head.weight"], initial["lm_head.weight"])


def test_the_default_text_trains_and_nothing_moves_while_it_fits(run):
    output = output_of(run("--limit", "2GiB"))
    assert {row[5] for row in step_rows(output)} == {"0%"}
    assert re.search(r"Limit +2,048 MiB \(cpu\.limit\)", output)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "text.txt: No such file"),
        (b"", "text.txt is empty"),
        ("\n".encode("utf-8-sig"), "text.txt is empty"),
        (TEXT.encode("latin-1"), "text.txt is not UTF-8"),
        (TEXT.encode("utf-16"), "text.txt is not UTF-8"),
    ],
    ids=["missing", "empty", "blank", "latin-1", "utf-16"],
)
def test_an_unusable_text_is_refused_before_the_model_is_sought(start, tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    assert complaint in complaint_of(ended(start("--text", "text.txt", "--model", "no-such-model")))


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ("--text short.txt", "too short: it has 10 tokens"),
        ("--seq-len 33", "at most 32 tokens"),
        ("--model no-such-model", "cannot load the model no-such-model"),
        ("--model no-such-model --output short.txt", "short.txt: File exists"),
        ("--model no-such-model --limit 14", "'14' has no unit"),
        ("--model no-such-model --policy mistaken.yaml", "mistaken.yaml:1: cpu.limt: unknown key"),
        ("--limit 50MiB", "cpu.limit allows 50"),
    ],
)
def test_a_mistake_ends_with_one_clear_line(run, tmp_path, args, complaint):
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "mistaken.yaml").write_text("cpu: {limt: 1GiB}")
    assert complaint in complaint_of(run(*args.split()))


def test_ctrl_c_ends_with_one_line(start, swap_folder, tmp_path):
    (tmp_path / "policy.yaml").write_text(f"placement: {{nvme: 100%}}\nnvme: {{path: '{swap_folder}'}}")
    # A background job's children would inherit an ignored SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    child = start("--steps", "100000", "--policy", "policy.yaml")
    signal.signal(signal.SIGINT, handler)
    assert any(step_rows(line) for line in child.stdout)
    child.send_signal(signal.SIGINT)
    assert complaint_of(ended(child)) == "interrupted\n"
    assert child.returncode == 130
