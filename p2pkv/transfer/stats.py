"""The counters of one transfer engine."""

from dataclasses import dataclass


@dataclass
class TransferStats:
    bytes_sent: int = 0
    bytes_received: int = 0
    checksum_mismatches: int = 0
    copy_violations: int = 0
    links_broken: int = 0
    staging_bytes: int = 0  # of the pieces now under way
    bad_frames: int = 0
