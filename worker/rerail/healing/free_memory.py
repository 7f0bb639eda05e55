"""How much memory a trainer can take without bringing its container or its machine near a limit."""

import psutil

from rerail.session import cgroups


def beyond_half() -> int:
    """The bytes that can be taken before half of the machine's memory, or of any cgroup's limit, is in use."""
    machine = psutil.virtual_memory()
    limits = [(machine.total, machine.total - machine.available), *cgroups.limits_and_uses()]
    return max(0, min(limit // 2 - used for limit, used in limits))
