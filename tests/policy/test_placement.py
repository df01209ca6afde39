from hypothesis import given, settings
from hypothesis import strategies as st

from offloadctl.policy.placement import Budget, Budgets, Item, Kind, Split, place, place_by_shares

EXTENT = 16
DEVICES = ("cpu", "cuda:0", "cuda:1")
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
amounts = st.integers(0, 1500)
items = st.builds(Item, st.integers(1, 300), st.sampled_from(DEVICES), st.just(True), st.sampled_from(Kind))
item_lists = st.lists(items, max_size=12)


def room(resident, staging=0, reserve=0, paging=0):
    return Budgets(*(Budget(most, most - staging, paging) for most in (resident, resident + reserve)))


def grown(old, more):
    return Budgets(*(Budget(b[0] + more, b[1] + more, b[2]) for b in (old.target, old.ceiling)))


rooms = st.fixed_dictionaries(dict.fromkeys(DEVICES, st.builds(room, amounts, *[st.integers(0, 99)] * 3)))


def bytes_on(device, items, splits):
    pairs = zip(items, splits, strict=True)
    return sum(split.cpu if device == "cpu" else split.gpu * (item.home == device) for item, split in pairs)


def offloaded(items, splits):
    return sum(s.nvme + s.cpu * (item.home != "cpu") for item, s in zip(items, splits, strict=True))


@seeded
@given(item_lists, rooms, amounts)
def test_every_byte_is_placed_once_and_cuts_fall_between_extents(items, rooms, disk):
    for item, split in zip(items, place(items, rooms, disk, EXTENT), strict=True):
        assert sum(split) == item.nbytes
        assert min(split) >= 0
        assert all(cut % EXTENT == 0 or cut == item.nbytes for cut in (split.gpu, split.gpu + split.cpu))
        assert item.home != "cpu" or split.gpu == 0


@seeded
@given(item_lists, rooms, amounts)
def test_never_over_budget(items, rooms, disk):
    for disk_bytes, level in ((10**9, "target"), (disk, "ceiling")):
        splits = place(items, rooms, disk_bytes, EXTENT)
        for device, device_room in rooms.items():
            held, budget = bytes_on(device, items, splits), getattr(device_room, level)
            own = [s for item, s in zip(items, splits, strict=True) if device in (item.home, "cpu")]
            leaves = any(s.nvme or (s.cpu and device != "cpu") for s in own)
            assert held <= max(budget.streaming_bytes if leaves else budget.resident_bytes, 0)


@seeded
@given(item_lists, rooms, st.sampled_from(DEVICES), amounts)
def test_more_room_never_offloads_more(items, rooms, device, more):
    before = place(items, rooms, 10**9, EXTENT)
    after = place(items, rooms | {device: grown(rooms[device], more)}, 10**9, EXTENT)
    assert bytes_on(device, items, after) >= bytes_on(device, items, before)
    assert offloaded(items, after) <= offloaded(items, before)


@seeded
@given(item_lists, amounts, st.integers(0, 50))
def test_only_the_overflow_moves_and_noise_moves_little(items, resident, noise):
    items = [item._replace(home="cpu") for item in items]
    before, after = (place(items, {"cpu": room(resident + more)}, 10**9, EXTENT) for more in (0, noise))
    assert offloaded(items, before) < max(sum(item.nbytes for item in items) - resident, 0) + EXTENT
    assert sum(abs(a.cpu - b.cpu) for a, b in zip(before, after, strict=True)) < noise + EXTENT


def test_state_leaves_before_parameters_and_small_tensors_last():
    items = [Item(160, "cpu"), Item(16, "cpu"), Item(320, "cpu", kind=Kind.PARAMETER)]
    assert [split.cpu for split in place(items, {"cpu": room(368)}, 10**9, EXTENT)] == [32, 16, 320]


def test_what_barely_fits_stays_whole_when_a_part_could_not_stream():
    assert place([Item(300, "cpu")], {"cpu": room(201, staging=20, reserve=99)}, 17, EXTENT) == [
        Split(0, 300, 0)
    ]


def test_what_cannot_move_stays_and_counts():
    items = [Item(16, "cpu"), Item(160, "cpu", movable=False)]
    assert place(items, {"cpu": room(100)}, 10**9, EXTENT) == [Split(0, 0, 16), Split(0, 160, 0)]


def test_reserves_are_used_before_giving_up():
    rooms = dict.fromkeys(DEVICES, room(160, reserve=160))
    assert place([Item(640, "cuda:0")], rooms, 10**9, EXTENT) == [Split(160, 160, 320)]
    assert place([Item(640, "cuda:0")], rooms, 0, EXTENT) == [Split(320, 320, 0)]
    assert place([Item(656, "cuda:0")], rooms, 0, EXTENT) == [Split(320, 320, 16)]


@seeded
@given(item_lists, st.sampled_from([(0.05, 0.55), (0, 0), (1, 0), (0, 1), (0.3, 0.7), (0.5, 0)]))
def test_fixed_shares_hold_to_an_extent(items, shares):
    items = [item._replace(home="cuda:0") for item in items]
    splits, total = place_by_shares(items, *shares, EXTENT), sum(item.nbytes for item in items)
    for tier, share in enumerate((*shares, 1 - sum(shares))):
        assert abs(sum(split[tier] for split in splits) - share * total) <= (EXTENT if share > 1e-9 else 0)
