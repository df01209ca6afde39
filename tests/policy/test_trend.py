from itertools import accumulate, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from offloadctl.policy.trend import FIRST_PATIENCE_STEPS, Trend

NOISE = 10
seeded = settings(derandomize=True, deadline=None, database=None)


def planned(observed):
    forecasts = accumulate(
        observed[1:], lambda f, room: f.after_step(room, NOISE), initial=Trend(observed[0])
    )
    return [forecast.room_bytes for forecast in forecasts]


@seeded
@given(st.lists(st.integers(-1000, 1000), min_size=1))
def test_never_plans_with_more_room_than_was_just_seen(observed):
    assert all(plan <= seen for plan, seen in zip(planned(observed), observed, strict=True))


@seeded
@given(st.lists(st.integers(500, 500 + NOISE), min_size=1, max_size=300))
def test_noise_moves_at_most_its_own_size_however_long_it_lasts(observed):
    assert sum(abs(a - b) for a, b in pairwise(planned(observed))) <= NOISE


@seeded
@given(st.integers(2, 200))
def test_a_recurring_spike_is_soon_remembered(period):
    rooms = planned([100 if step % period == 0 else 900 for step in range(3000)])
    assert sum(b > a for a, b in pairwise(rooms)) <= 3


def test_room_is_believed_once_it_has_lasted():
    assert planned([100] + [900] * FIRST_PATIENCE_STEPS) == [100] * FIRST_PATIENCE_STEPS + [900]


def test_the_end_of_lasting_pressure_is_believed_soon_whatever_came_before():
    spiky = [100 if step % 30 == 0 else 900 for step in range(200)]
    assert planned(spiky)[-1] == 100
    assert planned(spiky + [50] * FIRST_PATIENCE_STEPS + [900] * FIRST_PATIENCE_STEPS)[-1] == 900
