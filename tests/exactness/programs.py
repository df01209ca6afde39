"""A state machine that writes random programs, and demands the same of them with and without the wrapper.

Each rule runs on the unwrapped twin at once. The wrapped job runs the finished program afterwards, because
jobs that took turns would share autocast's cache and the global hooks, and so also a fault in those.
"""

import sys
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests import simulated_gpu
from tests.exactness.job import COPIES, EDITS, VIEWS, NotApplicable, PlainJob, WrappedJob
from tests.exactness.layouts import LAYOUTS
from tests.exactness.outcomes import differences
from tests.exactness.setups import NAMES, OFFLOADS, ON_THE_CPU, OPTIMIZERS, PAIRS, PLACEMENTS


def one_of(*choices):
    return st.sampled_from(choices)


flags = st.booleans()
indices = one_of(0, 1, 2)
kinds = one_of("weight", "state", "grad", "other state")
names = one_of(*NAMES)
pairs = one_of(*PAIRS)
placements = one_of("disk", "every tier", *PLACEMENTS)
# Weights are the last to leave, so a partial share moves them only if little else may move.
offloads = one_of("all", "parameters", "parameters", *OFFLOADS[-2:], *OFFLOADS)
works = one_of("forward", "accumulate", "step")


@dataclass
class Tally:
    """Of the programs that ran to their end with no difference."""

    programs: int = 0
    distinct: set = field(default_factory=set)
    operations: Counter = field(default_factory=Counter)
    refusals: int = 0
    offloading: int = 0
    moving_activations: int = 0
    disk_read_bytes: int = 0

    def add(self, text, program, outcomes, stats):
        self.programs += 1
        self.distinct.add(hash(text))
        self.operations.update(name for name, *_ in program)
        self.refusals += sum(where.startswith("raises") for outcome in outcomes for where in outcome)
        self.offloading += any(each.offload_fraction or each.moved_bytes for each in stats)
        self.moving_activations += any(any(each.activation_bytes.values()) for each in stats)
        self.disk_read_bytes += sum(each.disk_read_bytes for each in stats)

    def __str__(self):
        return (
            f"{self.programs} programs ({len(self.distinct)} distinct, {self.offloading} offloading, "
            f"{self.moving_activations} with activations), "
            f"{self.operations.total()} operations ({self.refusals} refused by torch), "
            f"{self.disk_read_bytes >> 20} MiB read from disk"
        )


def run_wrapped(folder, device, setup, program, outcomes):
    job = WrappedJob(folder / "checkpoint", device, *setup)
    try:
        for position, (operation, expected) in enumerate(zip(program, outcomes, strict=True)):
            different = differences(job.perform(*operation), expected)
            assert not different, f"operation {position}, {operation}, differs in {different}"
    finally:
        job.release()
        if device.type == "simgpu" and (violations := simulated_gpu.violations()):
            simulated_gpu.reset()  # Or every later program would fail too.
            raise AssertionError(violations)
    return job.stats


def replay(folder, device, setup, program):
    """Check one program again, as a failure printed it or a crash left it in `program.txt`."""
    twin = PlainJob(device, *setup)
    try:
        outcomes = [twin.perform(*operation) for operation in program]
    finally:
        twin.release()
    run_wrapped(folder, device, setup, program, outcomes)


class Programs(RuleBasedStateMachine):
    """A rule that lacks something to use makes it, since Hypothesis turns many rules off in each program."""

    def __init__(self, folder, device, tally):
        super().__init__()
        self.folder, self.device, self.tally = folder, device, tally
        self.setup = self.twin = self.saved_ties = None
        self.program, self.outcomes = [], []

    def do(self, *operation):
        try:
            self.outcomes.append(self.twin.perform(*operation))
        except NotApplicable:
            return
        self.program.append(operation)

    def teardown(self):
        if self.twin is None:
            return
        try:
            if sys.exception():  # Hypothesis has given this program up, or the twin has failed.
                return
            self.do("read_everything")
            for index in range(len(self.twin.losses))[-2:]:
                self.do("backward", index, False)
            self.do("close")
        finally:
            self.twin.release()
        text = f"{self.setup!r}, {self.program!r}"
        note(f"replay(folder, device, {text})")
        (self.folder / "program.txt").write_text(text)
        stats = run_wrapped(self.folder, self.device, self.setup, self.program, self.outcomes)
        self.tally.add(text, self.program, self.outcomes, stats)

    @initialize(
        optimizer=one_of(*OPTIMIZERS),
        has_model=one_of(True, True, True, False),
        weights=one_of("apart", "apart", "apart", "tied", "tied", "numpy", *LAYOUTS),
        placement=placements,
        offload=offloads,
        # Mostly with a step, after which things are offloaded.
        order=one_of(
            "wrap train", "wrap train", "wrap train switch_autocast", "train wrap step", "train wrap", "wrap"
        ),
    )
    def start(self, optimizer, has_model, weights, placement, offload, order):
        self.set_up(optimizer, has_model, weights, placement, offload, order)

    def set_up(self, optimizer, has_model, weights, placement, offload, order):
        self.setup = optimizer, has_model, weights == "tied"
        self.twin = PlainJob(self.device, *self.setup)
        if weights == "numpy":
            self.do("from_numpy", "weight", NAMES[0])
        elif weights in LAYOUTS:
            self.do("rearrange", "weight", "weights", weights)
        for name in order.split():
            self.do(name, *{"wrap": (placement, offload), "train": (False,)}.get(name, ()))

    @rule(in_closure=flags)
    def train(self, in_closure):
        self.do("train", in_closure)

    @rule()
    def step(self):
        self.do("step")

    @rule(work=one_of("forward", "forward", "evaluate"))
    def forward(self, work):
        self.do(work)

    @rule()
    def accumulate(self):
        self.do("accumulate")

    @rule(index=indices, how=one_of("backward", "retain", "retain", "drop"))
    def use_loss(self, index, how):
        if not self.twin.losses:
            self.do("forward")
        elif how == "drop":
            self.do("drop_loss", index % len(self.twin.losses))
        else:
            self.do("backward", index % len(self.twin.losses), how == "retain")

    @rule(set_to_none=flags)
    def zero_grad(self, set_to_none):
        self.do("zero_grad", set_to_none)

    @rule(by_norm=flags, foreach=flags)
    def clip(self, by_norm, foreach):
        self.do("clip", by_norm, foreach)

    @rule(then=one_of("forward", None, "accumulate"))
    def switch_autocast(self, then):
        """Often with a pass, since a block does nothing until it has cast the weights."""
        self.do("switch_autocast")
        if then:
            self.do(then)

    @rule(work=one_of("forward", "forward", "accumulate", "accumulate step"))
    def between_two_switches_of_autocast(self, work):
        for name in ("switch_autocast", *work.split(), "switch_autocast"):
            self.do(name)

    @rule(kind=kinds, name=names, how=one_of(*EDITS))
    def edit(self, kind, name, how):
        self.do("edit", kind, name, how)

    @rule(kind=kinds, name=names, how=one_of(*VIEWS), holds=one_of(True, True, False))
    def view(self, kind, name, how, holds):
        self.do("view", kind, name, how, holds)

    @rule(index=indices, how=one_of("write", "write", "read", "drop"), kind=kinds, view=one_of(*VIEWS))
    def use_held(self, index, how, kind, view):
        if self.twin.held:
            self.do("use_held", index % len(self.twin.held), how)
        else:
            self.do("view", kind, NAMES[index], view, True)

    @rule(kind=kinds, pair=pairs, layout=one_of(*LAYOUTS))
    def rearrange(self, kind, pair, layout):
        self.do("rearrange", kind, pair, layout)

    @rule(how=one_of("all state", "numpy", "numpy"), kind=kinds, pair=pairs)
    def share(self, how, kind, pair):
        self.do(*(("from_numpy", kind, PAIRS[pair][0]) if how == "numpy" else ("share_all_state", pair)))

    @rule(name=one_of(*NAMES[:3]), how=one_of("swap", "clone", "alias"))
    def stash_weight(self, name, how):
        self.do("stash_weight", name, how)

    @rule(how=one_of(*COPIES), loads=one_of(True, True, False), index=indices, with_weights=flags)
    def state_dicts(self, how, loads, index, with_weights):
        if loads and self.twin.state_dicts:
            self.do("load_state_dicts", index % len(self.twin.state_dicts), with_weights)
        else:
            self.do("keep_state_dicts", how)

    @rule(how=one_of("deepcopy", "torch.save", "go on"))
    def copy(self, how):
        self.do(*(("go_on_with_a_copy",) if how == "go on" else ("copy_and_edit", how)))

    @rule(saves=one_of(False, False, False, True), with_weights=one_of(True, True, False))
    def checkpoint(self, saves, with_weights):
        """Mostly a load, as a save waits for the disk."""
        if saves or self.saved_ties is None:
            self.do("save")
            self.saved_ties = self.twin.ties()
        else:
            # Without `model=` no weights are saved, and with other ties they count as another model's.
            self.do("load", with_weights and self.twin.has_model and self.twin.ties() == self.saved_ties)

    @rule(work=works, name=names)
    def watched(self, work, name):
        self.do("watched", work, name)

    @rule(work=works)
    def beside_a_reader(self, work):
        self.do("beside_a_reader", work)

    @rule()
    def switch_thread(self):
        self.do("switch_thread")

    @rule(placement=placements, offload=offloads)
    def set_policy(self, placement, offload):
        self.do("set_policy", placement, offload)

    @rule()
    def read_everything(self):
        """Only now and then, because it fetches every tensor."""
        self.do("read_everything")


class ProgramsAfterSteps(Programs):
    """Each rule comes right after a routine step, which has packs, and ends under the next pass if it can."""

    @initialize(
        optimizer=one_of(*(name for name in OPTIMIZERS if name.startswith(("AdamW", "SGD")))),
        has_model=flags,
        weights=one_of("apart", "apart", "tied"),
        placement=one_of("every tier", "disk", "mostly home"),
    )
    def start(self, optimizer, has_model, weights, placement):
        # With more of it offloaded, a model would be paged.
        self.set_up(
            optimizer, has_model, weights, "mostly home" if has_model else placement, "auto", "wrap train"
        )

    @invariant()
    def train_first(self):
        self.do("train", False)


class ProgramsThatAccumulate(ProgramsAfterSteps):
    """Each rule comes after the last of two passes, or after the step that follows it."""

    rounds = 0

    @initialize(
        optimizer=one_of(*(name for name in OPTIMIZERS if name.startswith(("AdamW", "SGD")))),
        has_model=flags,
        weights=one_of("apart", "apart", "tied"),
    )
    def start(self, optimizer, has_model, weights):
        self.set_up(optimizer, has_model, weights, "mostly home", "auto", "wrap train")

    @invariant()
    def train_first(self):
        self.rounds += 1
        for name in ("step", "zero_grad", "accumulate", "accumulate") * 2 + ("step",) * (
            self.rounds % 3 == 0
        ):
            self.do(name, *[True] * (name == "zero_grad"))


class ProgramsThatUpdateOnTheCpu(ProgramsThatAccumulate):
    """The simulated GPU rounds as the CPU does, but Adam's native kernel does not."""

    @initialize(optimizer=one_of("SGD", "SGD nesterov fused"), weights=one_of("apart", "tied"))
    def start(self, optimizer, weights):
        self.set_up(optimizer, True, weights, ON_THE_CPU, "auto", "wrap train")

    @rule(name=one_of(*NAMES[:3]))
    def stash_weight(self, name):
        """A clone would go to RAM, and could not become the weight."""
        self.do("stash_weight", name, "alias")
