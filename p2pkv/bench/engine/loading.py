"""`--only loading`: the time and the host memory that it takes to load a checkpoint of 16 GB."""

import json
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from p2pkv.bench import models
from p2pkv.bench.report import Row, against, figure
from p2pkv.models.checkpoint import weight_files
from p2pkv.models.config import read_config
from p2pkv.models.loading.load import load_model
from p2pkv.models.loading.stored import NUM_READERS, PIECE_BYTES
from p2pkv.models.model import Model
from p2pkv.models.shards import full_shape_of
from p2pkv.ops.group import SINGLE_RANK

MAX_MODEL_LEN = 1024
TENSORS_PER_FILE = 10


def measure(device: torch.device, **model_changes: int) -> list[Row]:
    """`model_changes` are to Llama-3.1-8B's config. On a CPU, the weights themselves are not counted."""
    torch.zeros(1, device=device)  # the CUDA context is no part of loading
    with models.dummy_model(**model_changes) as folder:
        _write_checkpoint(folder)
        files = weight_files(folder)
        num_bytes = sum(path.stat().st_size for path in files)

        _drop_from_page_cache(files)
        started_at = time.perf_counter()
        with ThreadPoolExecutor(NUM_READERS) as pool:
            list(pool.map(_read_and_discard, files))
        read_s = time.perf_counter() - started_at

        _drop_from_page_cache(files)
        config = read_config(folder)
        with _watching_anonymous_memory() as readings:
            started_at = time.perf_counter()
            load_model(config, folder, MAX_MODEL_LEN, torch.bfloat16, device)
            load_s = time.perf_counter() - started_at
    growth = max(readings) - readings[0] - (num_bytes if device.type == "cpu" else 0)
    return [
        against(f"loading {num_bytes / 1e9:.1f} GB", load_s, "reading the files", read_s, "s"),
        figure("anonymous host memory for loading", growth / 1e9, "GB"),
    ]


def _write_checkpoint(folder: Path) -> None:
    model = Model(read_config(folder), MAX_MODEL_LEN, torch.bfloat16, torch.device("cpu"), SINGLE_RANK)
    shapes = [(shard.name, full_shape_of(shard.ranges)) for shard in model.weight_shards()]
    for matrix, module in model.matrices().items():
        shapes += [(f"{module}.{part.name}", [each.length for each in part.ranges]) for part in matrix.parts]
    del model  # its memory was never touched
    pattern = torch.randn(1 << 20).bfloat16()
    weight_map = {}
    for first in range(0, len(shapes), TENSORS_PER_FILE):
        tensors = {}
        for name, shape in shapes[first : first + TENSORS_PER_FILE]:
            num_elements = torch.Size(shape).numel()
            tensors[name] = (
                pattern.repeat(num_elements // len(pattern) + 1)[:num_elements].view(shape).clone()
            )
            weight_map[name] = f"{first}.safetensors"
        save_file(tensors, folder / f"{first}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_and_discard(path: Path) -> None:
    buffer = bytearray(PIECE_BYTES)
    with path.open("rb") as file:
        while file.readinto(buffer):
            pass


@contextmanager
def _watching_anonymous_memory() -> Iterator[list[int]]:
    """Yields a list, which gets a reading at once and then every few milliseconds."""
    process = psutil.Process()
    is_done = threading.Event()

    def read() -> int:
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    def watch() -> None:
        while not is_done.wait(0.005):
            readings.append(read())

    readings = [read()]
    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        is_done.set()
        thread.join()
