"""Chooses tiles that fit a GPU's shared memory: 227 KiB on an H100, 99 on an A10 or L4, and 64 on a T4.

How much a kernel needs depends on the GPU and on Triton's version, so we find out by trying. Triton refuses
a kernel that is too large before it launches anything. A worker makes all these choices while it warms up.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TypeVar

import torch
import triton
from triton.runtime.errors import OutOfResources

from p2pkv.protocol.errors import SetupError

Tiling = TypeVar("Tiling", bound=Hashable)

INTERPRETED_MULTIPROCESSORS = 4  # what plans assume for Triton's interpreter, which runs kernels on a CPU

_first_fitting_index: dict[Hashable, int] = {}


@cache
def uses_tensor_cores(dtype: torch.dtype, device: torch.device) -> bool:
    """Triton uses tensor cores from Ampere on, except for exact float32.

    Without them it unrolls matrix products, so large tiles spill registers and take minutes to compile.
    """
    if dtype == torch.float32 or triton.knobs.runtime.interpret:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def num_multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETED_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def launch_first_fitting(
    description: str,
    device: torch.device,
    variant: Hashable,
    tilings: Sequence[Tiling],
    launch: Callable[[Tiling], None],
) -> None:
    """Launch with the first tiling that fits. `variant` holds all else that the kernel is compiled for."""
    key = description, device, variant, tuple(tilings)
    for index in range(_first_fitting_index.get(key, 0), len(tilings)):
        try:
            launch(tilings[index])
        except OutOfResources as error:
            if index == len(tilings) - 1:
                raise SetupError(
                    f"the {torch.cuda.get_device_name(device)} cannot run this model's {description}: even "
                    f"the smallest tiles need {error.required} of {error.name}, and it has {error.limit}"
                ) from error
        else:
            _first_fitting_index[key] = index
            return
