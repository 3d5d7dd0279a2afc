"""Faults to plant in a real process, before it starts to work."""

import ctypes
import os
import resource
import signal
import threading
import time
from array import array
from contextlib import suppress
from dataclasses import replace

import torch
from msgspec import structs

from p2pkv.protocol import codec
from p2pkv.protocol.membership import Membership
from p2pkv.runner.runner import ModelRunner
from p2pkv.scheduling.runner_io import ChunkBlocks, PenaltyArrays, new_block_table
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.scheduling.step import Step
from p2pkv.transfer.copier import Copier
from p2pkv.transfer.link import PROBE_NUMBER, PROBE_REGION, ReceiveLink
from p2pkv.transfer.worker_engine import WorkerEngine
from p2pkv.worker.kv_transfer import host_copier
from p2pkv.worker.ranks.rank import Rank
from p2pkv_proxy.app.config import ProxyConfig
from p2pkv_proxy.core.control_plane import ControlPlane

SCRIPT_MARK = "script:"
SCRIPT_OFFSET = 0x100  # each token is one character, from this code point on


def _before(owner, name, hook):
    """Call the hook before each call of a method, with the same arguments."""
    original = getattr(owner, name)

    def patched(self, *arguments):
        hook(self, *arguments)
        return original(self, *arguments)

    setattr(owner, name, patched)


def flip_bit(times=1):
    """Flip one bit of a piece as it lands in the pool, before the receiver's checksum."""
    num_flips_left = times
    launch = Copier.launch

    def launch_and_flip(self, region, row_words, source, target, checksum):
        nonlocal num_flips_left
        writes_pool = target is not None and target.blocks is not None
        if not num_flips_left or region == PROBE_REGION or not writes_pool:
            launch(self, region, row_words, source, target, checksum)
            return
        num_flips_left -= 1
        launch(self, region, row_words, source, target, checksum=False)
        block = memoryview(target.blocks).cast("i")[0]
        row = region.start % target.words.shape[2]
        with self._on_stream():
            target.words[region.first_layer, block, row, 1] ^= 1 << 30
        launch(self, region, row_words, target, None, checksum)

    Copier.launch = launch_and_flip


def flip_every_bit():
    """As `flip_bit`, in every piece, so that sending it again does not help."""

    flip_bit(times=1 << 30)


def slow_landing(seconds=0.3):
    """Delay each piece before it is written to the pool."""

    def sleep_unless_probe(self, job, arrival):
        if job.piece.number != PROBE_NUMBER:
            time.sleep(seconds)

    _before(ReceiveLink, "_land", sleep_unless_probe)
    _before(ReceiveLink, "_land_in_place", lambda *_: time.sleep(seconds))


def slow_and_failing_host_copies():
    """On every rank but rank 0, each copy to or from the host tier is late, and the first load fails."""
    submit = host_copier.HostCopier.submit
    has_failed = False

    def submit_badly(self, command, on_done):
        nonlocal has_failed
        if not self._follows_rank_0:
            submit(self, command, on_done)
        elif command.target == "device" and not has_failed:
            has_failed = True
            on_done("a planted fault")
        else:
            threading.Timer(0.05, submit, (self, command, on_done)).start()

    host_copier.HostCopier.submit = submit_badly


def late_host_tier():
    """Every rank but rank 0 is late to allocate its host tier."""
    _before(Rank, "_allocate_host_tier", lambda self, *_: time.sleep(2 if self._tp_group.rank else 0))


def scripted():
    """A request that has a script in its salt samples those tokens, as far as its grammar lets it."""
    sample_rows = Step.sample_rows

    def with_scripts(step):
        rows = sample_rows(step)
        for each in step.scheduled:
            params = each.request.params
            script = params.cache_salt.partition(SCRIPT_MARK)[2]
            index = each.position - len(params.prompt)
            for row in rows[each.first_row : each.first_row + len(each.choices)]:
                if index < len(script):
                    token = ord(script[index]) - SCRIPT_OFFSET
                    row.penalties = PenaltyArrays(array("i", [token]), array("f", [1000, 1, 0]))
        return rows

    Step.sample_rows = with_scripts


def script_salt(token_ids):
    """The `cache_salt` that makes workers with the fault `scripted` sample these tokens."""
    return SCRIPT_MARK + "".join(chr(SCRIPT_OFFSET + token) for token in token_ids)


def slow_steps():
    """Make a request last long enough to be interrupted."""

    _before(ModelRunner, "sample", lambda *_: time.sleep(0.02))


def steps_that_favour_a_split():
    """A large step does far more in a second than a small one, as with experts on a GPU."""

    def sleep(self, forward_input, *_):
        time.sleep(0.02 * sum(len(chunk.token_ids) for chunk in forward_input.chunks) ** 0.3)

    _before(ModelRunner, "forward", sleep)


def slow_logged_steps():
    """As `steps_that_favour_a_split`, and the log gets the lengths of each step's chunks."""

    def log_chunks(self, forward_input, *_):
        print("chunks:", [len(chunk.token_ids) for chunk in forward_input.chunks], flush=True)

    steps_that_favour_a_split()
    _before(ModelRunner, "forward", log_chunks)


def quick_balancer():
    policy = ProxyConfig.policy
    ProxyConfig.policy = lambda self: replace(policy(self), demand_window_s=2)


def lasting_links():
    """However slowly a test runs, no link closes for being idle."""
    WorkerEngine._idle_link_s = 600


def late_results():
    """As on a GPU, a step is still running when the next is planned."""

    ModelRunner.output_is_ready = lambda self: False


def _repeat_a_block(kv, blocks):
    kv[:, blocks[1]] = kv[:, blocks[2]]


def damage_block(lasts=False, spoil=_repeat_a_block):
    """For requests salted `damage...`, replace the second block with other tokens' valid KV."""
    runner = None
    is_broken = False

    def remember_runner(self, *_):
        nonlocal runner
        runner = self

    def damage(self, request, handoff, received_lengths):
        nonlocal is_broken
        blocks = request.sequences[0].block_tables[0] if received_lengths else []
        if len(blocks) > 2 and (is_broken or request.params.cache_salt.startswith("damage")):
            is_broken = lasts
            spoil(runner.caches[0].tensor, blocks)

    _before(ModelRunner, "__init__", remember_runner)
    _before(Scheduler, "_restore", damage)


def shift_layers():
    """As `damage_block`, but each layer gets the prompt's KV of the layer before it."""

    def shift(kv, blocks):
        for block in blocks[:-1]:
            raw = kv[:, block].view(torch.uint8)
            raw.copy_(raw.roll(1, dims=0))

    damage_block(spoil=shift)


def lasting_damage():
    """As `damage_block`, and also for every later request."""

    damage_block(lasts=True)


def wrong_slot():
    """A request salted `source` or `own` copies its state from or to a slot far beyond the pool."""

    forward_input = Step.forward_input

    def with_wrong_slots(step):
        result = forward_input(step)
        for index, chunk in enumerate(result.chunks):
            kv_blocks, state_blocks = chunk.blocks
            salt = step.scheduled[index].request.params.cache_salt
            if salt and state_blocks.copy_before:
                source, own = state_blocks.copy_before
                if salt == "source":
                    source = 99999
                else:
                    own = 99999
                wrong = ChunkBlocks(new_block_table([own]), (source, own), state_blocks.copy_after)
                result.chunks[index] = structs.replace(chunk, blocks=[kv_blocks, wrong])
        return result

    Step.forward_input = with_wrong_slots


def slower_steps():
    """Make a short request outlast a drain's start."""

    _before(ModelRunner, "sample", lambda *_: time.sleep(0.08))


def poison():
    """A step of a request salted `crash` raises, and one of a request salted `hang` never ends."""

    def check(step):
        salts = {each.request.params.cache_salt for each in step.scheduled}
        if "crash" in salts:
            raise RuntimeError("a planted fault")
        if "hang" in salts:
            time.sleep(3600)

    _before(Step, "forward_input", check)


def break_cuda():
    """On SIGALRM, read out of bounds on a side stream and survive the error, as a link's thread would."""

    def misread(*_):
        print("reading out of bounds", flush=True)
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream), suppress(RuntimeError):
            torch.zeros(4, device="cuda")[torch.tensor([9, 9], device="cuda")]
            stream.synchronize()

    signal.signal(signal.SIGALRM, misread)  # Triton's compiler takes SIGUSR1 for itself


def _raise_on_sigalrm(owner, name):
    """Make a method raise once the process has had SIGALRM."""
    alarms = []
    signal.signal(signal.SIGALRM, lambda *_: alarms.append(True))

    def check(*_):
        if alarms:
            raise ZeroDivisionError("a planted fault")

    _before(owner, name, check)


def break_control_thread():
    _raise_on_sigalrm(Membership, "heartbeats")


def break_proxy_tick():
    _raise_on_sigalrm(ControlPlane, "tick")


def break_proxy_read():
    _raise_on_sigalrm(ControlPlane, "heartbeat")


def dying_thread():
    """On SIGALRM, a thread raises. Forked ranks inherit this."""

    def die():
        raise ZeroDivisionError("a planted fault")

    signal.signal(signal.SIGALRM, lambda *_: threading.Thread(target=die, name="doomed").start())


def redirect():
    """Send standard output and error to the paths in STDOUT_PATH and STDERR_PATH."""

    for descriptor, variable in (1, "STDOUT_PATH"), (2, "STDERR_PATH"):
        if variable in os.environ:
            os.dup2(os.open(os.environ[variable], os.O_WRONLY), descriptor)


def limit_files():
    """No file may grow beyond MAX_FILE_BYTES, as if its disk were full."""

    limit = int(os.environ["MAX_FILE_BYTES"])
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


def native_chatter():
    """Each step writes to both descriptors as C code would, ignoring any error."""

    def write(*_):
        for descriptor in 1, 2:
            with suppress(OSError):
                os.write(descriptor, b"native\n")

    _before(ModelRunner, "sample", write)


def other_host():
    """Join the network namespace of the process that OTHER_HOST names."""

    with open(f"/proc/{os.environ['OTHER_HOST']}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def other_protocol():
    codec.PROTOCOL_VERSION += 1
