"""A ds_config's offload blocks, read as a policy."""

import copy
import json

import pytest

from offloadctl import PolicyError, load_policy
from offloadctl.policy.from_deepspeed import translate

CPU, NVME, AUTO, NONE = ({"device": device} for device in ("cpu", "nvme", "auto", "none"))
BOTH = ["optimizer", "parameters"]


def ds_config(state=None, params=None, stage=3, **zero):
    blocks = {"offload_optimizer": state, "offload_param": params}
    zero |= {name: block for name, block in blocks.items() if block is not None}
    return {"train_batch_size": "auto", "zero_optimization": {"stage": stage, **zero}}


@pytest.mark.parametrize(
    ("config", "policy"),
    [
        (ds_config(), {}),
        (ds_config(CPU), {"offload": "optimizer", "placement": {"cpu": 1.0}, "nvme": "off"}),
        (ds_config(cpu_offload=True), {"offload": "optimizer", "placement": {"cpu": 1.0}, "nvme": "off"}),
        (ds_config(CPU, CPU), {"offload": BOTH, "placement": {"cpu": 1.0}, "nvme": "off"}),
        (ds_config(NONE, NVME), {"offload": "parameters", "placement": {"nvme": 1.0}}),
        (ds_config(NVME | {"ratio": 0.3}), {"offload": "optimizer", "placement": {"gpu": 0.7, "nvme": 0.3}}),
        (
            ds_config(NVME | {"ratio": "0.5"}),
            {"offload": "optimizer", "placement": {"gpu": 0.5, "nvme": 0.5}},
        ),
        (ds_config(NVME | {"ratio": 0}), {"offload": "optimizer", "placement": {"gpu": 1.0}}),
        (ds_config(CPU | {"ratio": "auto"}), {"offload": "optimizer", "nvme": "off"}),
        (ds_config(AUTO | {"nvme_path": "auto"}, "auto"), {"offload": BOTH}),
        (ds_config(CPU, AUTO), {"offload": BOTH}),
        (ds_config(NONE, NONE), {"offload": "none"}),
        (ds_config(None, NONE), {"offload": "optimizer"}),
        (ds_config(NVME, NVME, stage=2), {"offload": "optimizer", "placement": {"nvme": 1.0}}),
        (
            ds_config(NVME | {"nvme_path": "/a"}, NVME | {"nvme_path": "/a/"}),
            {"offload": BOTH, "placement": {"nvme": 1.0}, "nvme": {"path": "/a"}},
        ),
        (
            ds_config(AUTO | {"nvme_path": "/a"}, NVME | {"nvme_path": "/b"}),
            {"offload": BOTH, "nvme": {"path": ["/a", "/b"]}},
        ),
    ],
)
def test_blocks_become_a_policy_and_leave_the_config(config, policy):
    before = copy.deepcopy(config)
    result = translate(config)
    assert load_policy(result.policy) == load_policy(policy)
    stage = config["zero_optimization"]["stage"]
    assert result.config == ds_config(stage=stage) | {"zero_allow_untested_optimizer": True}
    assert config == before


def test_parameters_that_lie_apart_from_the_state_are_left_to_deepspeed():
    params = CPU | {"pin_memory": True}
    result = translate(ds_config(NVME, params))
    assert result.config["zero_optimization"] == {"stage": 3, "offload_param": params}
    assert result.policy["offload"] == ["optimizer"]
    assert result.notes == ["offload_param is left to DeepSpeed, which keeps the parameters in RAM."]


def test_each_setting_without_effect_has_a_note():
    state = CPU | {"nvme_path": "/a", "pin_memory": "auto", "fast_init": False}
    result = translate(ds_config(state, CPU, stage=2, cpu_offload_use_pin_memory=True) | {"aio": {}})
    assert {note.split()[0] for note in result.notes} == {
        *(f"offload_optimizer.{key}" for key in state if key != "device"),
        *("offload_param", "cpu_offload_use_pin_memory", "aio"),
    }


def test_obsolete_switches_are_read_and_named():
    result = translate(ds_config(cpu_offload=True, cpu_offload_params=True))
    assert result.policy == translate(ds_config(CPU, CPU)).policy
    assert result.config["zero_optimization"] == {"stage": 3}
    assert [note.split()[:3] for note in result.notes] == [
        [key, "is", "obsolete,"] for key in ("cpu_offload", "cpu_offload_params")
    ]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"offload_optimizer": CPU}, "offload_optimizer"),
        (ds_config() | {"offload_optimizer": CPU}, "offload_optimizer"),
        (ds_config() | {"optimizer": {"params": {"cpu_offload": True}}}, "optimizer.params.cpu_offload"),
        (ds_config(offload_params=CPU), "zero_optimization.offload_params"),
        (ds_config(offload_optimizer_device="cpu"), "zero_optimization.offload_optimizer_device"),
        (ds_config(nvme_path="/a"), "zero_optimization.nvme_path"),
    ],
)
def test_a_misplaced_offload_key_is_named(config, key):
    result = translate(config)
    assert result.policy == {}
    assert [note.partition(" is not read")[0] for note in result.notes] == [key]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ds_config(CPU, zenflow={}), "zero_optimization.zenflow: runs DeepSpeed's own"),
        (ds_config(CPU, reflow={}), "zero_optimization.reflow"),
        (ds_config(CPU | {"super_offload": True}), "offload_optimizer.super_offload"),
        (ds_config(CPU, NVME), "offload_param.device: parameters cannot all go to the disk"),
        (ds_config({"devise": "cpu"}), "offload_optimizer.devise: unknown key; did you mean `device`"),
        (ds_config({"device": "disk"}), "offload_optimizer.device: .* did you mean `nvme`"),
        (ds_config(CPU | {"ratio": 30}), "offload_optimizer.ratio: 30 is not a number from 0 to 1"),
        (ds_config(CPU | {"ratio": "nan"}), "offload_optimizer.ratio: 'nan' is not a number"),
        (ds_config(CPU | {"ratio": "half"}), "offload_optimizer.ratio: 'half' is not a number"),
        (ds_config(NVME | {"nvme_path": 3}), "offload_optimizer.nvme_path: 3 is not a path"),
        (ds_config(CPU, cpu_offload=True), "cpu_offload: says the same"),
        (ds_config("cpu"), "offload_optimizer: 'cpu' is not understood"),
        ({"zero_optimization": 3}, "zero_optimization: 3 is not understood"),
        ({"compile": {"deepcompile": True}}, "compile.deepcompile"),
        ({"fp16": {"fp16_master_weights_and_grads": True}}, "fp16.fp16_master_weights_and_grads"),
        (None, "not a ds_config"),
    ],
)
def test_what_cannot_work_is_refused_by_name(config, message):
    with pytest.raises(PolicyError, match=message):
        translate(config)


def test_a_file_may_have_a_bom_crlf_comments_and_trailing_commas(tmp_path):
    config = ds_config(NVME, sub_group_size=1e7)
    text = "\ufeff// ours\n" + json.dumps(config, indent=2).replace("\n}", ",\n}") + "\n\n"
    (tmp_path / "ds.json").write_text(text, newline="\r\n")
    assert translate(tmp_path / "ds.json") == translate(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n"b" 2}', "ds.json:3: not JSON"),
        ('{"a": 1, "a": 2}', "ds.json: a: repeated key"),
        ("[1]", "ds.json: not a ds_config"),
        ("", "ds.json: not a ds_config"),
        ('{"model_type": "gpt2", "bf16": true}', "ds.json: not a ds_config"),
        ("offload: optimizer\n", "ds.json: not a ds_config"),
        ('\n```json\n{"zero_optimization": {}}\n```', "ds.json:2: remove the Markdown fence"),
        ("[" * 100_000, "ds.json: not JSON"),
        (None, "ds.json: cannot be read .No such file"),
    ],
    ids=["syntax", "repeat", "list", "empty", "model", "policy", "fence", "deep", "missing"],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "ds.json").write_text(text)
    with pytest.raises(PolicyError, match=message):
        translate(str(tmp_path / "ds.json"))
