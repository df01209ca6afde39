"""Each family of models and of adapters, bit for bit, under a limit that the plain recipe exceeds."""

import pytest

from tests.integrations.ranks import Launcher
from tests.long import long

pytest.importorskip("transformers")
pytest.importorskip("peft")

from tests.paging import recipe_scenarios as recipes
from tests.paging.architectures import ARCHITECTURES
from tests.paging.recipe_scenarios import faults

# Dense, mixtures of experts, vision-language and state-space. The sweep must not lose any of these.
WELL_KNOWN = {"gpt2", "llama", "gemma3_text", "qwen3", "mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"}
WELL_KNOWN |= {"llava", "qwen2_5_vl", "qwen3_vl_moe", "gemma3", "mamba", "mamba2", "jamba", "falcon_mamba"}


def some(default, others):
    return [*default, *(pytest.param(each, marks=long) for each in others)]


@pytest.mark.parametrize("kind", some(["qwen3_moe", "llava", "mamba2"], ["llama"]))
def test_constructing_loading_training_and_saving(kind, tmp_path, run_forked):
    assert faults(*run_forked(recipes.in_one_line, kind=kind, folder=tmp_path)) == []


@pytest.mark.parametrize("kind", some(["mixtral"], ["llama", "llava", "mamba2"]))
def test_a_stock_script_under_the_prefix(kind, tmp_path, run_forked):
    assert faults(*run_forked(recipes.under_the_prefix, kind=kind, folder=tmp_path)) == []


@pytest.mark.parametrize("kind", some(["qwen3_moe"], ["llama", "llava", "mamba2"]))
def test_a_stock_script_that_starts_from_a_config(kind, tmp_path, run_forked):
    assert faults(*run_forked(recipes.constructed_under_the_prefix, kind=kind, folder=tmp_path)) == []


@long
@pytest.mark.simulated_gpu
def test_a_mixture_that_exceeds_the_gpu_and_ram(tmp_path, run_forked):
    assert faults(*run_forked(recipes.on_a_small_gpu, folder=tmp_path), recipes.GPU_ROOM_BYTES) == []


@long
def test_every_architecture_that_can_be_shrunk(tmp_path):
    with Launcher(recipes.__name__, timeout_seconds=3600) as launcher:
        [found] = launcher.run("sweep", 1, kinds=ARCHITECTURES, folder=tmp_path)
    assert {kind: each for kind, each in found.items() if each} == {}
    assert found.keys() >= WELL_KNOWN
    assert len(found) > len(ARCHITECTURES) / 2


@pytest.fixture(scope="module")
def bases(tmp_path_factory, run_forked):
    pytest.importorskip("bitsandbytes")
    return run_forked(recipes.create_base, folder=tmp_path_factory.mktemp("bases"))


@pytest.mark.parametrize("kind", some(["stored in 4 bits"], ["plain", "quantised at loading"]))
def test_lora_writes_its_frozen_base_once(kind, bases, tmp_path, run_forked):
    outcome = run_forked(recipes.lora_in_one_line, kind=kind, base=bases[kind], folder=tmp_path)
    plain, ours, (written_bytes, base_bytes) = outcome
    assert faults(plain, ours) == []
    # Each weight is used in six passes. The few that come back for good give up their place on disk.
    assert base_bytes > recipes.ROOM_BYTES
    assert base_bytes / 2 < written_bytes < base_bytes * 1.3


@long
@pytest.mark.parametrize("kind", ["plain", "stored in 4 bits", "quantised at loading"])
def test_lora_in_a_stock_script_under_the_prefix(kind, bases, tmp_path, run_forked):
    assert (
        faults(*run_forked(recipes.lora_under_the_prefix, kind=kind, base=bases[kind], folder=tmp_path)) == []
    )
