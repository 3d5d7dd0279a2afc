"""Ends a worker that still sends heartbeats but can do no more work, so that its requests go elsewhere."""

import logging
import os
import time

import torch

from p2pkv.transfer.cuda import spawn
from p2pkv.worker.loop import StepLoop

log = logging.getLogger(__name__)

INTERVAL_S = 0.25


def check_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.default_stream(device).query()  # raises after a fault in any stream


def watch(loop: StepLoop, device: torch.device, step_timeout_s: float) -> None:
    def run() -> None:
        # Intervals are counted, not timed, so that a step is not blamed for a pause of the whole process.
        turn, waited_s = 0, 0.0
        try:
            while waited_s <= step_timeout_s:
                time.sleep(INTERVAL_S)
                before, turn = turn, loop.turn
                waited_s = waited_s + INTERVAL_S if 0 < before == turn else 0
                check_device(device)
            log.critical("exiting: a step has taken longer than --step-timeout, %g s", step_timeout_s)
        except RuntimeError as error:
            log.critical("exiting: %s is beyond use: %s", device, error)
        logging.shutdown()
        os._exit(1)

    spawn(run, device, "p2pkv-watchdog")
