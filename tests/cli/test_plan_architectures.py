"""`plan` counts what transformers counts, or refuses and says why."""

import json
import warnings

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.long import long

AMPLE = ("--gpu", "1PiB", "--ram", "64GiB", "--disk", 0, "--json")
TASKS = [
    names for key, names in vars(modeling_auto).items() if key.startswith("MODEL_FOR_") and "_NAMES" in key
]
SMALL = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=4, vocab_size=300)
ATTENDING = SMALL | dict(num_attention_heads=4, num_key_value_heads=2)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Some default configs name another model on the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def saved(folder, name, **sizes):
    """Saves the class's config, and returns transformers' count."""
    cls = getattr(transformers, name)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        config = cls.config_class(**sizes)
        config.architectures = [name]
        config.save_pretrained(folder)
        return cls(config).num_parameters()


@pytest.mark.parametrize(
    ("name", "sizes", "precisions"),
    [
        ("MixtralForCausalLM", ATTENDING, ("fp32", "autocast", "bf16", "fp16", "pure-bf16")),
        ("DeepseekV3ForCausalLM", {}, ("fp32",)),
        ("Qwen3VLForConditionalGeneration", {}, ("autocast",)),
        ("Gemma3ForConditionalGeneration", {}, ("bf16",)),
        ("Gemma4ForCausalLM", dict(num_hidden_layers=6), ("bf16",)),
        ("WhisperForConditionalGeneration", dict(encoder_layers=1, decoder_layers=1), ("bf16",)),
        ("T5ForConditionalGeneration", dict(num_layers=1), ("autocast",)),
        ("MambaForCausalLM", dict(num_hidden_layers=1), ("bf16",)),
        ("Qwen3NextForCausalLM", dict(num_hidden_layers=4), ("autocast",)),
        ("BertForSequenceClassification", dict(num_hidden_layers=1), ("fp32",)),
        ("ViTForImageClassification", dict(num_hidden_layers=1), ("bf16",)),
    ],
)
def test_each_family_is_planned_with_transformers_count(command, tmp_path, name, sizes, precisions):
    count = saved(tmp_path, name, **sizes)
    for precision in precisions:
        outcome = command("plan", tmp_path, "--precision", precision, "--batch", 2, *AMPLE)
        assert (outcome.code, outcome.err) == (0, "")
        assert (outcome.json["parameters"], outcome.json["traced"].split()[0]) == (count, name)
        assert "config lacks" not in outcome.out


def one_class_of_each_type():
    """A head if there is one, since that is what gets trained."""
    preferred = [
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ]
    classes = {}
    for names in (*preferred, modeling_auto.MODEL_MAPPING_NAMES, *TASKS):
        for kind, name in names.items():
            classes.setdefault(kind, name if isinstance(name, str) else name[0])
    return sorted(set(classes.values()))


@long
@pytest.mark.parametrize("name", one_class_of_each_type())
def test_every_architecture_has_transformers_count_or_is_refused(command, tmp_path, record_property, name):
    try:
        count = saved(tmp_path, name)
    except Exception as error:
        pytest.skip(f"transformers cannot build it from its defaults: {type(error).__name__}")
    outcome = command("plan", tmp_path, "--sequence", 64, *AMPLE)
    record_property("refusal", outcome.err)
    if outcome.code == 2:
        assert "takes" in outcome.error_line or "cannot follow a pass" in outcome.error_line
    else:
        assert (outcome.code, outcome.json["parameters"]) == (0, count)


def planned(command, folder, config, *options):
    (folder / "config.json").write_text(json.dumps(config))
    return command("plan", folder, "--sequence", 16, *AMPLE, *options)


def test_a_config_that_names_no_class_gets_the_whole_model(command, tmp_path):
    sizes = dict(encoder_layers=1, decoder_layers=1)
    count = saved(tmp_path, "WhisperForConditionalGeneration", **sizes)
    assert planned(command, tmp_path, sizes | dict(model_type="whisper")).json["parameters"] == count


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (dict(model_type="llama", architectures=["LlamaWithValueHead"]), "no class 'LlamaWithValueHead'"),
        (dict(model_type="own", architectures=["LlamaForCausalLM"]), "code of its own"),
        (dict(model_type="own", rms_norm_eps=1e-5), "a plain decoder"),
        (dict(model_type="llama", architectures=["LlamaModel"]), "loss is left out"),
        (dict(model_type="llama", quantization_config=dict(quant_method="awq")), "quantization is ignored"),
        (dict(model_type="llava", text_config=ATTENDING, vision_config=ATTENDING), "such as images"),
        (dict(model_type="mamba", num_hidden_layers=1), "Fused kernels"),
    ],
)
def test_the_verdict_says_where_it_approximates(command, tmp_path, config, words):
    headline, *lines = planned(command, tmp_path, ATTENDING | config).json["verdict"]
    assert "approximation" in headline
    assert words in lines[0]


def test_a_fault_in_a_vision_models_config_is_not_blamed_on_an_image_that_plan_made_up(command, tmp_path):
    def plan(sections):
        rope = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=sections)
        text = ATTENDING | dict(rope_parameters=rope)
        return planned(
            command, tmp_path, dict(model_type="glm4v", text_config=text, vision_config=dict(depth=1))
        )

    assert plan([2, 1, 1]).code == 0
    assert "[8, 12, 12]" in plan([8, 12, 12]).error_line


@pytest.mark.parametrize(
    ("config", "defaults"),
    [
        (dict(model_type="gpt2", num_layers=2, hidden_size=48, n_head=12), "vocab_size 50257, n_layer 12."),
        (ATTENDING | dict(model_type="qwen3_moe", num_experts=128), "moe_intermediate_size 768."),
        (dict(model_type="llava", text_config=ATTENDING), "vision_config.hidden_size 1024, "),
    ],
    ids=["misspelt", "experts", "tower"],
)
def test_sizes_that_a_config_lacks_are_named_with_their_defaults(command, tmp_path, config, defaults):
    headline, note, *_ = planned(command, tmp_path, config).json["verdict"]
    assert "approximation" in headline
    assert f"the config lacks: {defaults}" in note


def test_an_exact_answer_has_no_such_remark(command, tmp_path):
    plan = planned(command, tmp_path, ATTENDING | dict(model_type="llama")).json
    assert (plan["notes"], "approximation" in plan["verdict"][0]) == ([], False)


@pytest.mark.parametrize(
    "sizes",
    [
        dict(block_configs=[dict(ffn=dict(ffn_mult=2.6)), dict(ffn=dict(no_op=True))]),
        dict(moe_num_experts=64),
        dict(kv_lora_rank=512),
        dict(vision_config=SMALL),
    ],
    ids=lambda sizes: next(iter(sizes)),
)
def test_sizes_that_no_code_reads_are_refused_by_name(command, tmp_path, sizes):
    outcome = planned(command, tmp_path, ATTENDING | dict(model_type="own", rms_norm_eps=1e-5) | sizes)
    assert (outcome.code, next(iter(sizes)) in outcome.error_line) == (2, True)


def test_a_configs_text_cannot_steer_the_terminal_or_forge_a_line(command, tmp_path):
    text = "[red]\x1b[2J\nWith offloadctl: forged"
    (folder := tmp_path / text.replace("/", "")).mkdir()
    (folder / "config.json").write_text(
        json.dumps(ATTENDING | dict(model_type="llama", architectures=[text]))
    )
    printed = command("plan", folder, "--sequence", 16, *AMPLE[:-1]).out
    assert printed.count(r"[red]\x1b[2J\nWith offloadctl: forged") == 2
    assert "\x1b" not in printed
