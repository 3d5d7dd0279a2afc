"""Checks the Dockerfile's text. No image is built."""

import re
from pathlib import Path

DOCKERFILE = Path(__file__).parents[2] / "Dockerfile"


def test_the_cuda_image_looks_for_the_driver_where_gke_mounts_it():
    stage = DOCKERFILE.read_text().partition(" AS cuda\n")[2].partition("\nFROM ")[0]
    paths = re.findall(r"^ENV .*\bLD_LIBRARY_PATH=(\S+)", stage, re.MULTILINE)
    assert "/usr/local/nvidia/lib64" in paths[-1].split(":")
