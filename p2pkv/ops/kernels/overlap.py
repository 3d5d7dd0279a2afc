"""Programmatic dependent launch: from Hopper on, a kernel may start before the one in front of it has ended.

A small step is hundreds of kernels of a few microseconds each, so the gaps between them count. A kernel that
takes part has an argument named `launch_pdl`, which Triton also reads as its launch option of that name. So
no kernel can start early without having been compiled to wait.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def can_overlap(device: torch.device) -> bool:
    return not triton.knobs.runtime.interpret and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def wait_for_earlier_kernels(launch_pdl: tl.constexpr):
    """Until this returns, a program may read only weights and the step's inputs, and may write nothing.

    Every program must call it, since the next kernel waits only for this one.
    """
    if launch_pdl:
        gdc_launch_dependents()
        gdc_wait()
