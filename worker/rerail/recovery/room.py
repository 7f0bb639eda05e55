"""How many slices a worker has the memory for."""

import resource
from pathlib import Path

import tensorflow as tf
from tensorflow.python.client import device_lib

from rerail import processes
from rerail.session import cgroups

_KEPT_FREE = 0.05
_MACHINE = Path("/proc/meminfo")


class Room:
    """All that a step has added to the memory in use is taken to grow with the slices, which errs on the safe side."""

    def __init__(self) -> None:
        """Before a stage's first step."""
        self._before = _resident_bytes()
        self._gpu = tf.config.list_logical_devices("GPU")[:1]
        self._before_on_gpu = [tf.config.experimental.get_memory_info(gpu.name)["current"] for gpu in self._gpu]
        devices = device_lib.list_local_devices() if self._gpu else []
        self._gpu_limits = [device.memory_limit for device in devices if device.device_type == "GPU"]
        self._most_held = 1

    def most_slices(self, own: int, neighbours: int) -> int:
        """`own` are this worker's slices now. So many `neighbours` may share its machine, and grow as it does."""
        self._most_held = held = max(self._most_held, own)
        peak, now = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, _resident_bytes()
        room = [(free_bytes(neighbours) - (peak - now), peak - self._before)]
        for gpu, before, limit in zip(self._gpu, self._before_on_gpu, self._gpu_limits, strict=False):
            peak = tf.config.experimental.get_memory_info(gpu.name)["peak"]
            room.append((int(limit * (1 - _KEPT_FREE)) - peak, peak - before))
        return min(held + max(0, free) * held // max(1, used) for free, used in room)


def _resident_bytes() -> int:
    return int(processes.facts(Path("/proc/self/status"))["VmRSS"]) << 10


def free_bytes(neighbours: int) -> int:
    total, available = (int(processes.facts(_MACHINE)[name]) << 10 for name in ("MemTotal", "MemAvailable"))
    limits = [(total, total - available), *cgroups.limits_and_uses()]
    return max(0, min(int(limit * (1 - _KEPT_FREE)) - used for limit, used in limits)) // neighbours
