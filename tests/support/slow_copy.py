"""A kernel that lets the next one start at once, and only much later writes its output."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer


@triton.jit
def slow_copy(source, target, count, NANOSECONDS: tl.constexpr, BLOCK: tl.constexpr):
    gdc_launch_dependents()
    now = globaltimer()
    deadline = now + NANOSECONDS
    while now < deadline:
        now = globaltimer()
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(target + offsets, tl.load(source + offsets, offsets < count), offsets < count)
