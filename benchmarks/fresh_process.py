"""For the benchmarks that import these by this name."""

from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process

__all__ = ["Failure", "in_fresh_process"]
