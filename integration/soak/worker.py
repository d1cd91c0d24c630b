"""A vLLM worker extension that reports what must not grow while it serves."""

from pathlib import Path
from resource import getpagesize

import torch

from moe_backends.kernels.cache import compiled


class Gauges:
    def read_gauges(self) -> dict[str, int]:
        torch.cuda.synchronize()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "kernels_loaded": compiled.cache_info().misses,
            "gpu_bytes": torch.cuda.memory_allocated(),
            "host_bytes": resident_pages * getpagesize(),
        }
