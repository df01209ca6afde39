"""Accelerate's configuration, read as a policy."""

import json

import pytest
import yaml

from offloadctl import PolicyError, load_policy
from offloadctl.policy.from_accelerate import translate_file

HEAD = "distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config:\n"
TO_DISK = {"offload": ["optimizer", "parameters"], "placement": {"nvme": 1.0}, "nvme": {"path": "/swap"}}


@pytest.fixture
def translated(tmp_path):
    def translate(text):
        (tmp_path / "a.yaml").write_text(text)
        return translate_file(str(tmp_path / "a.yaml"))

    return translate


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
def test_its_keys_become_a_policy_and_a_ds_config(translated, dump):
    section = {"zero_stage": 3, "gradient_clipping": 0.5, "zero3_save_16bit_model": True}
    section |= {"offload_optimizer_device": "nvme", "offload_optimizer_nvme_path": "/swap"}
    section |= {"offload_param_device": "nvme", "offload_param_nvme_path": "none"}
    result = translated(dump(yaml.safe_load(HEAD) | {"deepspeed_config": section}))
    assert load_policy(result.policy) == load_policy(TO_DISK)
    assert result.notes == []
    assert result.config["zero_optimization"] == {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    assert (result.config["gradient_clipping"], result.config["bf16"]) == (0.5, {"enabled": True})


def test_the_stage_is_2_unless_it_is_given(translated):
    result = translated(HEAD + "  offload_optimizer_device: cpu\n  offload_param_device: cpu\n")
    assert result.policy["offload"] == ["optimizer"]
    assert result.notes[0].startswith("offload_param is dropped")


def test_a_named_ds_config_is_sought_in_the_working_directory_and_then_beside_the_file(
    translated, tmp_path, monkeypatch
):
    (cwd := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(cwd)
    for folder, device in ((tmp_path, "cpu"), (cwd, "nvme")):
        config = {"zero_optimization": {"offload_optimizer": {"device": device}}}
        (folder / "ds.json").write_text(json.dumps(config))
        result = translated(HEAD + "  deepspeed_config_file: ds.json\n")
        assert getattr(load_policy(result.policy).placement, device) == 1
        assert str(folder / "ds.json") in result.notes[0]


def test_misplaced_keys_are_named(translated):
    result = translated(HEAD + "  offload_optimiser_device: cpu\noffload_param_device: cpu\n")
    keys = [note.partition(" is not read")[0] for note in result.notes]
    assert keys == ["deepspeed_config.offload_optimiser_device", "offload_param_device"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "  offload_param_device: cpuu", ":4: deepspeed_config.offload_param_device: .* mean `cpu`"),
        (HEAD + "  zero_stage: 4", ":4: deepspeed_config.zero_stage: '4' is not understood"),
        (HEAD + "zero_stage: 3", ":3: deepspeed_config: needs keys"),
        (HEAD + "  deepspeed_config_file: no.json", ":4: .* 'no.json' is neither in the working directory"),
        (HEAD + "  deepspeed_config_file: a\n  offload_param_device: cpu", ":5: .* accelerate refuses it"),
        (HEAD + "  deepspeed_config_file: a.yaml", ": not a ds_config"),
        (HEAD + "\tzero_stage: 3", ":4: .* not tabs"),
        (
            "distributed_type: FSDP\nfsdp_config:\n  fsdp_offload_params: true",
            ":1: .* 'FSDP' is not DEEPSPEED",
        ),
        ("model_name_or_path: gpt2\ndeepspeed: ds.json\nbf16: true", ": not a ds_config"),
    ],
)
def test_a_mistake_is_named_with_its_line(translated, text, message):
    with pytest.raises(PolicyError, match="a.yaml" + message):
        translated(text)
