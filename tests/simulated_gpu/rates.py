"""How fast a simulated machine is. These are assumptions, from data sheets and common measurements."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rates:
    """Bytes a second, unless a name says otherwise. machine/machine.h mirrors the fields in this order."""

    flops_16_bit: float
    flops_32_bit: float
    """What large matrix products sustain, a second."""
    device_memory: float
    processors: float
    """A multi-tensor kernel with fewer blocks than this gets that share of `device_memory`."""
    upload: float
    download: float
    pageable: float = 12e9
    pinning: float = 10e9
    host_memory: float = 150e9
    """Read and written by native kernels, on all cores."""
    host_thread_memory: float = 6e9
    """Read and written when torch changes a dtype on one core."""
    disk_read: float = 6e9
    disk_write: float = 4e9
    """Of each disk, which does one or the other at a time."""
    disk_seconds: float = 100e-6
    """Before a request starts. Those of several requests overlap."""
    least_seconds: float = 2e-6
    """On the device, for each kernel and copy."""
    launch_seconds: float = 4e-6
    """On the host, for each kernel and copy."""
    call_seconds: float = 1e-6
    """On the host, for a cached allocation, an event's record, wait or query, or a tensor of a list."""
    segment_seconds: float = 200e-6
    """On the host, for cudaMalloc or cudaFree."""
    wake_seconds: float = 10e-6
    """After the host has waited."""
    python_factor: float = 1.0
    """Virtual seconds for each second of CPU time outside the simulator. With 0, every run is alike."""


H100 = Rates(
    flops_16_bit=480e12, flops_32_bit=50e12, device_memory=2800e9, processors=132, upload=50e9, download=50e9
)
RTX_4090 = replace(
    H100,
    flops_16_bit=165e12,
    flops_32_bit=55e12,
    device_memory=900e9,
    processors=128,
    upload=24e9,
    download=24e9,
    host_memory=70e9,
)
