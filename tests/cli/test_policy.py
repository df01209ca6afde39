import json

import jsonschema
import pytest
import yaml

from offloadctl import Policy, PolicyError, load_policy
from offloadctl.analysis.policy_schema import policy_schema
from offloadctl.policy.schema import GpuPolicy, MemoryPolicy, NvmePolicy, Shares
from offloadctl.policy.values import AUTO, OFF, ON
from offloadctl.units import UNIT_BYTES
from tests.cli.conftest import ROOT

FILES = [*sorted((ROOT / "configs").glob("*.yaml")), *sorted((ROOT / "tests/policy/stored").glob("*.yaml"))]
VALIDATOR = jsonschema.Draft7Validator(policy_schema())
DS_CONFIG = {
    "train_batch_size": 8,
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "nvme", "nvme_path": "/mnt/[fast] disk", "buffer_count": 4},
    },
}


@pytest.fixture
def ds_config(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(DS_CONFIG))
    return tmp_path / "ds.json"


def test_check_shows_how_a_file_is_read(command, tmp_path):
    (tmp_path / "p.yaml").write_bytes(b"\xef\xbb\xbfcpu: {limit: 24G}\r\nnvme: {path: '[red]swap'}\r\n\r\n")
    outcome = command("policy", "check", tmp_path / "p.yaml")
    rows = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert outcome.code == 0
    assert {"cpu.limit 24GB (22.4 GiB)", "cpu.reserve auto default", f"nvme.path {tmp_path}/[red]swap"} < set(
        rows
    )


def test_check_goes_through_all_files(command, tmp_path):
    (tmp_path / "bad.yaml").write_text("log: none\ncpu: {limit: 14}\n")
    outcome = command("policy", "check", tmp_path / "bad.yaml", FILES[0], "--json")
    bad, good = outcome.json["files"]
    assert (outcome.code, outcome.json["valid"], bad["valid"]) == (1, False, False)
    assert "bad.yaml:2: cpu.limit: '14' has no unit" in bad["error"]
    assert load_policy(good["policy"]) == load_policy(FILES[0])


@pytest.mark.parametrize(("name", "complaint"), [("missing.yaml", "no such file"), (".", "a folder")])
def test_check_tells_a_wrong_name_from_a_wrong_policy(command, tmp_path, name, complaint):
    outcome = command("policy", "check", tmp_path / name)
    assert outcome.code == 2
    assert complaint in outcome.error_line


def test_the_schema_is_valid_and_has_every_key(command):
    schema = command("policy", "schema").json
    jsonschema.Draft7Validator.check_schema(schema)
    assert list(schema["properties"]) == list(Policy.model_fields)
    for key, model in {
        "placement": Shares,
        "gpu": GpuPolicy,
        "cpu": MemoryPolicy,
        "nvme": NvmePolicy,
    }.items():
        (section,) = (form for form in schema["properties"][key]["anyOf"] if "properties" in form)
        assert section["properties"].keys() == model.model_fields.keys()


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_schema_accepts_the_examples(path):
    VALIDATOR.validate(yaml.safe_load(path.read_text()))


AMOUNTS = [
    "48GiB",
    "24 GiB",
    "512Mi",
    "4.5GB",
    "24gb",
    "24G",
    "5e8",
    "5.0e+8",
    "1_000_000_000",
    "4096B",
    "4096 bytes",
]
AMOUNTS += ["80%", "80 %", "0.8", ".5", "1.0", "14", "24000", "1,5GB", "4XB", "-1GiB", "GiB", "50", "2.5"]
AMOUNTS += ["1__0GB", "1e1000B", *(f"2{unit}" for unit in UNIT_BYTES)]
WORDS = [AUTO, *ON, *OFF, "adaptive", "all", "Auto", "None", "OFF", "null", "", "[]", "{}", "maybe"]
SPELLINGS = {
    "nvme:\n  limit: %s": [*AMOUNTS, "0"],
    "cpu:\n  limit: %s": AMOUNTS,
    "gpu:\n  reserve: %s": ["10%", "1GiB", "0"],
    "placement: %s": [
        "adaptive",
        "cpu",
        "{cpu: 60%, nvme: 0.4}",
        "{cpu: 1, gpu: off}",
        "{ram: 1}",
        "{cpu: 4GB}",
    ],
    "offload: %s": [
        "all",
        "Optimizer",
        "[optimizer, gradients]",
        "optimizer, parameters",
        "[none]",
        "[weights]",
    ],
    "nvme: %s": ["{path: /a}", "{path: [/a, /b]}", "{path: off}", "{path: [/a, /a]}", "{folder: /a}"],
    "nvme:\n  engine: %s": ["io_uring", "io-uring", "THREADS", "libaio"],
    "cpu: %s": ["{limit: null}", "48GiB", "{path: /a}", "{node_limit: 1TB}"],
    "gpu: %s": ["{node_limit: 1TB}"],
    "master_weights: %s": ["yes"],
    "update_on: %s": ["cpu", "compute", "gpu"],
    "%s": ["lgo: a", "log: run.jsonl", "log: off", "log: [a]"],
}


@pytest.mark.parametrize("template", SPELLINGS)
def test_the_schema_agrees_with_the_loader(template, tmp_path):
    for value in SPELLINGS[template] + WORDS:
        (tmp_path / "p.yaml").write_text(text := template % value)
        try:
            is_valid = bool(load_policy(tmp_path / "p.yaml"))
        except PolicyError:
            is_valid = False
        if text == "placement: {}":  # That shares add up is beyond a schema.
            continue
        # Editors differ in which values they take for numbers and booleans.
        assert VALIDATOR.is_valid(yaml.safe_load(text)) == is_valid, text
        if is_valid and value not in ("null", "", "{limit: null}"):
            assert VALIDATOR.is_valid(yaml.load(text, yaml.BaseLoader)), text


def test_from_deepspeed_prints_a_policy_that_loads(command, ds_config, tmp_path):
    outcome = command("policy", "from-deepspeed", ds_config)
    (tmp_path / "p.yaml").write_text(outcome.out)
    policy = load_policy(tmp_path / "p.yaml")
    assert (policy.placement.nvme, str(policy.nvme.path[0])) == (1, "/mnt/[fast] disk")
    assert "buffer_count is dropped" in outcome.err


def test_from_deepspeed_writes_both_files_and_replaces_none_unasked(command, ds_config, tmp_path):
    line = ["policy", "from-deepspeed", ds_config, "-o", tmp_path / "p.yaml", "--config-output"]
    assert "add --force" in command(*line, ds_config).error_line
    assert "the same file" in command(*line, tmp_path / "p.yaml").error_line
    assert "there is no folder" in command(*line, tmp_path / "no" / "ds.json").error_line
    assert list(tmp_path.iterdir()) == [ds_config]
    assert json.loads(ds_config.read_text()) == DS_CONFIG

    translation = command(*line, ds_config, "--force", "--json").json
    assert load_policy(tmp_path / "p.yaml") == load_policy(translation["policy"])
    assert json.loads(ds_config.read_text()) == translation["config"]
    assert translation["config"]["zero_optimization"] == {"stage": 3}


def test_from_deepspeed_names_a_mistake(command, ds_config):
    ds_config.write_text(ds_config.read_text().replace('"nvme"', '"nmve"'))
    outcome = command("policy", "from-deepspeed", ds_config)
    assert outcome.code == 2
    assert "did you mean `nvme`?" in outcome.error_line
