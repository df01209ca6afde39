"""GPU memory that the kernel counts as RAM, as it does on GH200 and GB200."""

from pathlib import Path

from offloadctl.sensors.procfs import field_bytes, read_file

NODES = Path("/sys/devices/system/node")
_AVAILABLE = (b"MemFree:", b"Active(file):", b"Inactive(file):")


class GpuNodes:
    """The NUMA nodes that are GPUs. `GpuSensor` offers their memory, so RAM must not offer it again."""

    def __init__(self, procfs: Path, nodes: Path = NODES) -> None:
        # CXL memory has no CPUs either, and is RAM. A container may be shown only some of the machine's GPUs.
        are_gpus_nodes = any(procfs.glob("driver/nvidia/gpus/*/numa_status"))
        cpu_lists = nodes.glob("node*/cpulist") if are_gpus_nodes else ()
        self._files = [cpus.with_name("meminfo") for cpus in cpu_lists if not read_file(cpus).strip()]

    def total_bytes(self) -> int:
        return self._sum(b"MemTotal:")

    def available_bytes(self) -> int:
        return self._sum(*_AVAILABLE)

    def _sum(self, *names: bytes) -> int:
        return sum(field_bytes(text, name) or 0 for text in map(read_file, self._files) for name in names)
