from tests.training import HALF_ON_DISK, Twins, mlp


def test_scalars_are_the_statistics_under_flat_names(device):
    stats = Twins(policy=HALF_ON_DISK, model=mlp(device)).step(2).opt.stats()
    scalars = stats.scalars()
    assert scalars["offload/bytes/nvme"] == stats.bytes["nvme"] > 0
    assert scalars["offload/offload_fraction"] == stats.offload_fraction
    assert scalars["offload/steps"] == 2
    limit = stats.limits[str(device)]
    name = str(device).replace(":", "")
    assert scalars[f"offload/limits/{name}/headroom_bytes"] == limit.limit_bytes - limit.used_bytes
    assert {type(value) for value in scalars.values()} == {float}
    assert stats.scalars(prefix="")["bytes/cpu"] == stats.bytes["cpu"]
