"""What passes have really taken replaces the guess of what their logits need."""

from offloadctl.memory.leaps import Leaps

GUESS, LEVEL = 1000, 5000


def after(*iterations):
    """Each has a guess, and the leap that followed it."""
    leaps = Leaps()
    for guess, leap in iterations:
        leaps.note(LEVEL, 0, is_programs=True)
        leaps.expect(guess)
        leaps.note(LEVEL + 10, leap - 10, is_programs=True)
        leaps.end_iteration()
    return leaps


def test_the_guess_holds_until_several_passes_have_tested_it():
    assert after(*[(GUESS, 750)] * 2).expect(GUESS) == GUESS
    assert after(*[(GUESS, 750)] * 3).expect(GUESS) == 750


def test_the_worst_pass_counts_in_proportion_and_never_above_the_guess():
    assert after((GUESS, 100), (GUESS, 800), (GUESS, 600)).expect(2 * GUESS) == 1600
    assert after((GUESS, 100), (GUESS, 1500), (GUESS, 600)).expect(GUESS) == GUESS


def test_far_smaller_passes_say_nothing():
    assert after(*[(GUESS, 100)] * 3).expect(3 * GUESS) == 3 * GUESS


def test_what_a_step_or_a_move_takes_is_no_leap():
    leaps = after(*[(GUESS, 500)] * 2)
    leaps.expect(GUESS)
    leaps.note(2 * LEVEL, 0, is_programs=False)
    leaps.note(2 * LEVEL, 600, is_programs=True)
    leaps.end_iteration()
    assert leaps.expect(GUESS) == 600
