"""What passes have really taken replaces the guess of what their logits need."""

from offloadctl.memory.margin_estimate import MarginEstimate

GUESS, LEVEL = 1000, 5000


def after(*iterations):
    """Each has a guess, and the growth that followed it."""
    margin = MarginEstimate()
    for guess, growth in iterations:
        margin.note(LEVEL, 0, is_programs=True)
        margin.expect(guess)
        margin.note(LEVEL + 10, growth - 10, is_programs=True)
        margin.end_iteration()
    return margin


def test_the_guess_holds_until_several_passes_have_tested_it():
    assert after(*[(GUESS, 750)] * 2).expect(GUESS) == GUESS
    assert after(*[(GUESS, 750)] * 3).expect(GUESS) == 750


def test_the_worst_pass_counts_in_proportion_and_never_above_the_guess():
    assert after((GUESS, 100), (GUESS, 800), (GUESS, 600)).expect(2 * GUESS) == 1600
    assert after((GUESS, 100), (GUESS, 1500), (GUESS, 600)).expect(GUESS) == GUESS


def test_far_smaller_passes_say_nothing():
    assert after(*[(GUESS, 100)] * 3).expect(3 * GUESS) == 3 * GUESS


def test_what_a_step_or_a_move_takes_is_no_leap():
    margin = after(*[(GUESS, 500)] * 2)
    margin.expect(GUESS)
    margin.note(2 * LEVEL, 0, is_programs=False)
    margin.note(2 * LEVEL, 600, is_programs=True)
    margin.end_iteration()
    assert margin.expect(GUESS) == 600
