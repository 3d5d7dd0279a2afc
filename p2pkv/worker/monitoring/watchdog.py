"""Ends a worker that still sends heartbeats but can do no more work, so that its requests go elsewhere."""

import logging
import os
import time

import torch

from p2pkv.transfer.cuda import spawn
from p2pkv.worker.devices import check_device
from p2pkv.worker.loop import StepLoop

log = logging.getLogger(__name__)

INTERVAL_S = 0.25


def start_watchdog(loop: StepLoop, device: torch.device, step_timeout_s: float) -> None:
    def watch() -> None:
        # Time is counted in sleeps and not by the clock, so that a pause of the whole process blames no step.
        last_iteration = 0
        stuck_s = 0.0
        try:
            while stuck_s <= step_timeout_s:
                time.sleep(INTERVAL_S)
                iteration = loop.iteration
                is_stuck = iteration > 0 and iteration == last_iteration
                stuck_s = stuck_s + INTERVAL_S if is_stuck else 0
                last_iteration = iteration
                check_device(device)
            log.critical("exiting: a step has taken longer than --step-timeout, %g s", step_timeout_s)
        except RuntimeError as error:
            log.critical("exiting: %s is beyond use: %s", device, error)
        logging.shutdown()
        os._exit(1)

    spawn(watch, device, "p2pkv-watchdog")
