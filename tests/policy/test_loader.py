"""Policy files: the ones we ship, the ways people save them, and the mistakes they make."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from offloadctl.errors import PolicyError
from offloadctl.policy import document
from offloadctl.policy.loader import load_policy
from offloadctl.policy.schema import Amount, GpuPolicy, MemoryPolicy, NvmePolicy, Policy, Shares
from offloadctl.units import GiB, MiB

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent / "stored"

CONFIGS = {
    "adaptive": {},
    "all-nvme": {"placement": {"nvme": 1}},
    "bf16-masters": {"master_weights": True},
    "no-disk": {"nvme": {"limit": 0}},
    "node-budget": {"cpu": {"node_limit": "200GiB"}, "nvme": {"node_limit": "1TiB"}},
    "ram-budget": {"cpu": {"limit": 12 * GiB, "reserve": GiB}},
    "several-disks": {
        "nvme": {"path": ["/mnt/nvme0/swap", "/mnt/nvme1/swap"], "limit": 1.5e12, "reserve": 0.05}
    },
    "three-tiers": {"placement": {"gpu": 0.05, "cpu": 0.55, "nvme": 0.4}},
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("SCRATCH", "/scratch/ada")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs(path):
    assert load_policy(path) == load_policy(CONFIGS[path.stem])


def test_the_default_config_shows_every_key():
    shown = yaml.safe_load((ROOT / "configs/adaptive.yaml").read_text())
    assert shown.keys() == Policy.model_fields.keys()
    assert shown["cpu"].keys() == MemoryPolicy.model_fields.keys()
    assert shown["gpu"].keys() == GpuPolicy.model_fields.keys()
    assert shown["nvme"].keys() == NvmePolicy.model_fields.keys()


def test_a_policy_stored_by_release_0_1_0_keeps_its_meaning():
    policy = load_policy(STORED / "0.1.0.yaml")
    assert policy.placement == Shares(gpu=0.05, cpu=0.55, nvme=0.4)
    assert policy.offload == ("optimizer",)
    assert (policy.gpu.limit, policy.gpu.reserve) == (Amount(share=0.8), Amount(size=512 * MiB))
    assert (policy.cpu.limit, policy.cpu.reserve) == (Amount(size=48 * GiB), Amount(share=0.1))
    assert (policy.nvme.limit, policy.nvme.reserve) == (Amount(size=15 * 10**11), Amount(size=5 * 10**8))
    assert policy.nvme.path == (
        Path("/mnt/a"),
        Path("/home/ada/swap"),
        Path("/scratch/ada/swap"),
        STORED / "swap",
    )
    assert (policy.nvme.engine, policy.master_weights, policy.update_on) == ("threads", True, "cpu")
    assert policy.log == STORED / "logs/steps.jsonl"


def test_loading_does_not_import_torch():
    code = "import sys, offloadctl.policy.loader; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcpu:\n  limit: 10GB\n",
        "cpu:\r\n  limit: 10GB\r\n",
        "---\ncpu:\n  limit: 10GB\n---\n",
        '{"cpu": {"limit": 1e10}, "log": null}',
        "cpu: {limit: 10\xa0GB}  # caf\xe9\xa0",
        "cpu: {limit: 010000000000}",
        "cpu: {limit: !!str 10GB}",
    ],
)
def test_ways_to_save_one_policy(load_text, text):
    assert load_text(text) == Policy(cpu={"limit": "10GB"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_names_the_encoding(load_text, encoding):
    policy = load_text("\ufefflog: /caf\xe9/\U0001f4be\r\ncpu: {limit: 10GB}\r\n".encode(encoding))
    assert policy == Policy(log="/caf\xe9/\U0001f4be", cpu={"limit": "10GB"})
    assert load_text("\ufeff".encode(encoding)) == Policy()


@pytest.mark.parametrize("text", ["", "# later\n", "---\n", "{}"])
def test_an_empty_file_is_the_defaults(load_text, text):
    assert load_text(text) == Policy()


def test_anchors_and_merge_keys(load_text):
    policy = load_text(
        "gpu: &a {limit: 80%, reserve: 1GB}\ncpu: &b {limit: 70%, <<: *a}\nnvme: {<<: [*b, *a]}"
    )
    for tier in (policy.cpu, policy.nvme):
        assert (str(tier.limit), str(tier.reserve)) == ("70%", "1GB")


@pytest.mark.parametrize(
    ("text", "folder"),
    [
        ("2024", "2024"),
        ("2024-01-01", "2024-01-01"),
        ("010", "010"),
        ("1:30", "1:30"),
        ("./off", "off"),
        ("a/../b", "b"),
        ("cost$$", "cost$"),
        ("${SCRATCH}_2/swap", "/scratch/ada_2/swap"),
        ("'~'", "/home/ada"),
    ],
)
def test_folders_are_read_as_written_beside_the_file(load_text, tmp_path, text, folder):
    assert load_text(f"nvme:\n  path: {text}").nvme.path == (tmp_path / folder,)


def test_one_folder_under_two_names_is_refused(load_text, tmp_path):
    (tmp_path / "link").symlink_to("swap")
    with pytest.raises(PolicyError, match="listed twice"):
        load_text("nvme: {path: [swap, link]}")


@pytest.mark.parametrize(
    ("text", "where", "advice"),
    [
        ("cpu:\n  limit: 14", "2: cpu.limit", "write 14GiB"),
        ("cpu:\n  limit: 1", "2: cpu.limit", "1GiB"),
        ("cpu:\n  limit: 0", "2: cpu.limit", "write auto"),
        ("cpu:\n  limit: 1:30", "2: cpu.limit", "such as 24GiB"),
        ("cpu:\n  limit: .inf", "2: cpu.limit", "such as 24GiB"),
        ("cpu:\n  limit: true", "2: cpu.limit", "such as 24GiB"),
        ("cpu:\n  limit: 120%", "2: cpu.limit", "more than 100%"),
        ("cpu: {limit: 1,5GB}", "1: cpu.5GB", "a comma ends a value"),
        ("cpu: 48GiB", "1: cpu", "{limit: 48GiB}"),
        ("cpu: off", "1: cpu", "{limit: 48GiB}"),
        ("master_weights: maybe", "1: master_weights", "true or false"),
        ("update_on: gpu", "1: update_on", "`compute`"),
        ("nvme:\n  engine: iouring", "2: nvme.engine", "`io_uring`"),
        ("offload:\n- optimizer\n- gradient", "3: offload", "gradients"),
        ("offload: optimizer, weights", "1: offload", "parameters"),
        ("offload: optimiser", "1: offload", "`optimizer`"),
        ("placement: nvme", "1: placement", "{nvme: 100%}"),
        ("placement: off", "1: placement", "`offload: none`"),
        ("placement:\n  cpu: 60\n  nvme: 40", "2: placement.cpu", "write 60%"),
        ("placement: {cpu: 60%, nvme: 38%}", "1: placement", "add up to 98%"),
        # Contradictions
        ("nvme: off\nplacement:\n  nvme: 100%", "3: placement.nvme", "switched off"),
        ("offload: []\nplacement: {cpu: 1}", "2: placement", "something to move"),
        ("cpu:\n  limit: 4GiB\n  reserve: 4GiB", "3: cpu.reserve", "lower the reserve"),
        ("nvme:\n  reserve: 100%", "2: nvme.reserve", "lower the reserve"),
        # Paths
        ("nvme:\n  path:\n  - /a\n  - $UNSET/b", "4: nvme.path", "$UNSET is not set"),
        ("nvme:\n  path: $EMPTY/swap", "2: nvme.path", "is empty"),
        ("nvme:\n  path: ${SCRATCH:-/tmp}", "2: nvme.path", "$NAME"),
        ("nvme:\n  path:\n  - /a\n  - /a/", "4: nvme.path", "listed twice"),
        ("nvme:\n  path: /a, /b", "2: nvme.path", "[/a, /b]"),
        ("nvme:\n  path: [/a, off]", "2: nvme.path", "./off"),
        ("nvme:\n  path: \u201c/a\u201d", "2: nvme.path", "curly quotes"),
        ("nvme:\n  path: off\n  limit: 14", "3: nvme.limit", "14GiB"),
        ("log: ~no-such-user/log", "1: log", "no home folder"),
        ("log: true", "1: log", "not a path"),
        ("log: ''", "1: log", "not a usable path"),
        # Keys
        ("cpu:\n  limt: 4GB", "2: cpu.limt", "did you mean `limit`?"),
        ("RAM: {limit: 4GB}", "1: RAM", "did you mean `cpu`?"),
        ("cpu:\nlimit: 4GB", "2: limit", "`cpu: {limit: ...}`"),
        ("cpu:\n  path: /a", "2: cpu.path", "belongs under nvme"),
        ("cpu:\n  log: a", "2: cpu.log", "top level"),
        ("cpu.limit: 4GB", "1: cpu.limit", "`cpu: {limit: ...}`"),
        ("nvme_path: /a", "1: nvme_path", "`nvme: {path: ...}`"),
        ("stage: 3", "1: stage", "the keys here are placement, offload"),
        ("cpu:\n  limit: 4GB\n  limit: 5GB", "3: cpu.limit", "line 2"),
        ("nvme: &a\n  engine: auto\ncpu:\n  <<: *a", "2: cpu.engine", "belongs under nvme"),
        # Syntax
        ("cpu:\n\tlimit: 4GB", "2", "not tabs"),
        ("cpu:\n  limit:4GB", "1: cpu", "a space after each colon"),
        ("log: a\ncpu:\xa0auto\ngpu: auto", "2", "non-breaking"),
        ("cpu:\n  limit: 4GB\n reserve: 1GB", "3", "indentation"),
        ("log: a\ncpu: {limit: 4GB\ngpu: auto\n", "2", "brackets are closed"),
        ("nvme: {path: ${SCRATCH}/a}", "1", "in quotes"),
        ("```yaml\nlog: a\n```", "1", "Markdown fence"),
        ("log: a\n---\nlog: b", "2", "second document"),
        ("- cpu", "1", "keys and values"),
        ("[cpu]: 1", "1", "not a key"),
        ("cpu: {<<: 1}", "1: cpu", "alias of a mapping"),
        ("log: !!python/name:os.getcwd", "1: log", "not supported"),
        ("log: a\ncpu: \x00", "2", "control character"),
        (b"log: a\n# caf\xe9", "2", "save the file as UTF-8"),
        ("log: a".encode("utf-16-le"), "1", "save the file as UTF-8"),
        ("log: a".encode("utf-32"), "1", "save the file as UTF-8"),
        ("# \u010a\nlog: a".encode("utf-16")[:-1], "2", "not UTF-16-LE text"),
        ("cpu:\r\n  limit: 14".encode("utf-16"), "2: cpu.limit", "write 14GiB"),
        ("cpu:\n\tlimit: 4GB".encode("utf-16"), "2", "not tabs"),
        ("log: a\ncpu:\xa0auto".encode("utf-16"), "2", "non-breaking"),
    ],
)
@pytest.mark.parametrize("parser", [document._PARSER, yaml.BaseLoader], ids=["default", "no-libyaml"])
def test_a_mistake_names_its_file_line_key_and_cure(
    load_text, tmp_path, monkeypatch, parser, text, where, advice
):
    monkeypatch.setattr(document, "_PARSER", parser)
    with pytest.raises(PolicyError) as caught:
        load_text(text)
    assert str(caught.value).startswith(f"{tmp_path}/policy.yaml:{where}: ")
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("configs/adaptive.yml", "no such file; did you mean configs/adaptive.yaml"),
        ("missing/policy.yaml", "a relative path starts at"),
        ("configs", "a folder, not a file"),
        ("cpu:\n  limit: 4GiB\n", "looks like YAML text"),
        ("a\0b", "cannot be read"),
    ],
)
def test_a_source_that_is_no_file(monkeypatch, source, message):
    monkeypatch.chdir(ROOT)
    with pytest.raises(PolicyError, match=message):
        load_policy(source)


def test_the_size_limit_is_exactly_1_mib(load_text):
    text = "master_weights: true\n#".ljust(MiB)
    assert load_text(text).master_weights
    with pytest.raises(PolicyError, match="over 1 MiB"):
        load_text(text + " ")


def doubling(first, step):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {step.replace('@', f'*a{n}')}\n" for n in range(80)
    )


ALMOST_MIB = MiB - 100
OVERSIZED = {
    "alias bomb": (doubling("x", "[@, @]"), "expand the file past 1 MiB"),
    "merge bomb": (doubling("{x: y}", "{<<: [@, @]}"), "expand the file past 1 MiB"),
    "long alias": (f"log: &a {'x' * (MiB // 2)}\ncpu: *a", "expand the file past 1 MiB"),
    "recursion": ("cpu: &a {limit: *a}", "inside its own anchor"),
    "nesting": ("cpu: " + "[" * 100 + "]" * 100, "nested too deeply"),
    "open brackets": ("[" * ALMOST_MIB, "levels|nesting"),
    "many entries": ("- a\n" * (ALMOST_MIB // 4), "too many entries"),
    "many directives": ("".join(f"%TAG !{n}! a\n" for n in range(60_000)) + "--- a", "too many entries"),
    "many folders": (f"nvme: {{path: {list(range(65))}}}", "at most 64"),
    "long key": ("? " + "k" * ALMOST_MIB, "unknown key"),
    "long number": ("cpu:\n  limit: " + "9" * ALMOST_MIB, "too long"),
    "long path": ("log: " + "a/" * (ALMOST_MIB // 2), "too long"),
    "long anchor": ("log: *" + "a" * ALMOST_MIB, "not defined"),
    "long line": ("log: '" + "a" * ALMOST_MIB, "not valid YAML"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_policy_is_refused_briefly(load_text, name):
    text, message = OVERSIZED[name]
    with pytest.raises(PolicyError, match=message) as caught:
        load_text(text)
    assert len(str(caught.value)) < 600
