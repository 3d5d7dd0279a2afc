"""Divides this machine's cores among the CPU workers that have work right now.

OpenMP's threads wait for each other after every operation, so two workers that both use all cores are
several times slower than two that use half each. A fixed split would waste an idle worker's half.
"""

import fcntl
import os
import tempfile
from pathlib import Path

import torch


class CpuCores:
    """A busy worker locks one byte of a file that all share. The kernel unlocks it if the worker dies."""

    def __init__(self) -> None:
        self._num_cores = torch.get_num_threads()  # this is OMP_NUM_THREADS, if the user has set it
        path = Path(tempfile.gettempdir(), f"p2pkv-cores-{os.getuid()}")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        torch.set_num_threads(1)  # workers load their weights at the same time

    def claim(self) -> None:
        """Count as busy, and take this worker's share of the cores for the next step."""
        has_lock = False
        num_busy_others = 0
        for byte in range(self._num_cores):
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            except (BlockingIOError, PermissionError):
                num_busy_others += 1
                continue
            if has_lock:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
            has_lock = True
        num_threads = max(1, self._num_cores // (num_busy_others + 1))
        if num_threads != torch.get_num_threads():
            torch.set_num_threads(num_threads)

    def release(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN)
