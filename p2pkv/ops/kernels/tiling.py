"""Chooses tiles that fit a GPU's shared memory: 227 KiB on an H100, 99 on an A10 or L4, and 64 on a T4.

What a kernel needs depends on the GPU and on Triton's release, so Triton is asked by trying. It refuses
a kernel that is too large before it launches anything. A worker's warm-up settles every choice.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TypeVar

import torch
from triton.runtime.errors import OutOfResources

from p2pkv.protocol.errors import SetupError

Tiling = TypeVar("Tiling")

_first_that_fits: dict[Hashable, int] = {}


@cache
def uses_tensor_cores(dtype: torch.dtype, device: torch.device) -> bool:
    """Triton uses them from Ampere on, and not for exact float32.

    Without them its products are unrolled, so large tiles only spill registers, and take minutes to compile.
    """
    return dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


def launch_fitting(
    what: str,
    device: torch.device,
    shape: Hashable,
    tilings: Sequence[Tiling],
    launch: Callable[[Tiling], None],
) -> None:
    """Launch with the first tiling that fits. `shape` holds all else that the kernel is compiled for."""
    key = what, device, shape
    for index in range(_first_that_fits.get(key, 0), len(tilings)):
        try:
            launch(tilings[index])
        except OutOfResources as error:
            if index == len(tilings) - 1:
                raise SetupError(
                    f"the {torch.cuda.get_device_name(device)} cannot run this model's {what}: even the "
                    f"smallest tiles need {error.required} of {error.name}, and it has {error.limit}"
                ) from error
        else:
            _first_that_fits[key] = index
            return
