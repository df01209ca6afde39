import random

from offloadctl.transfer.timeline import Timeline


class Storage:
    def __init__(self):
        self.role = id(self)


def test_routed_experts_neither_swell_it_nor_make_it_forget_the_fixed_layers():
    rng, timeline = random.Random(0), Timeline()
    layers, experts = [Storage() for _ in range(8)], [Storage() for _ in range(192)]
    for _ in range(3000):
        for storage in layers + rng.sample(experts, 8):
            timeline.note(storage)
    assert len(timeline._next) <= 16 * 200
    for storage in layers[:2]:
        timeline.note(storage)
    assert list(timeline.ahead())[:6] == layers[2:]
