"""Asks NVIDIA's driver which CUDA release it supports.

The Makefile runs this file before anything is installed, so it may import only the standard library.
"""

import ctypes


def driver_release() -> int | None:
    """The newest major CUDA release that the driver supports, or None without a working driver and a GPU.

    This asks NVML, whose interface is stable, instead of parsing the output of nvidia-smi, which is not.
    """
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2() != 0:
        return None
    gpus = ctypes.c_uint()
    version = ctypes.c_int()  # 13030 stands for 13.3
    try:
        if nvml.nvmlDeviceGetCount_v2(ctypes.byref(gpus)) != 0 or gpus.value == 0:
            return None
        if nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(version)) != 0:
            return None
    finally:
        nvml.nvmlShutdown()
    return version.value // 1000


if __name__ == "__main__":
    print(driver_release() or "")
