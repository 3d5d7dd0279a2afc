"""The counters of one transfer engine."""

from dataclasses import dataclass


@dataclass
class TransferStats:
    bytes_sent: int = 0
    bytes_received: int = 0
    checksum_mismatches: int = 0
    copy_violations: int = 0  # addresses that a copy refused, because they were out of bounds
    links_broken: int = 0
    staging_bytes: int = 0  # of the pieces that are now in flight over NCCL and TCP
    bad_frames: int = 0
