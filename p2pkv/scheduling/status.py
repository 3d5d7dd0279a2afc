"""The statuses of a request on one worker, and the table of legal transitions between them."""

from enum import Enum, auto

from p2pkv.protocol.stages import WorkerStage


class Status(Enum):
    # These hold no blocks.
    WAITING_FOR_GRAMMAR = auto()  # every request starts here, and one without a grammar leaves at once
    WAITING = auto()  # it will be computed here
    WAITING_FOR_PREFILL = auto()  # its KV will come from a prefill worker, which has not started on it
    WAITING_FOR_BLOCKS = auto()  # its prefill worker has started, and has offered the KV
    WAITING_FOR_MIGRATION = auto()  # a peer will send it in mid-stream, but has not said how long it is

    # These hold blocks.
    FETCHING = auto()  # its prefix is coming from the host tier or a peer, and it then waits again
    RESERVED = auto()  # its prefill has not started, so it gives its blocks back on demand
    WITHDRAWING = auto()  # a reservation that is giving them back, until its transfer unpins them
    RECEIVING = auto()  # its KV is on the way
    RUNNING = auto()
    PREEMPTED = auto()  # it gives its blocks back as soon as no launched step uses them
    MIGRATING = auto()  # it is paused on its way to another worker, and runs on here if that fails
    SENDING = auto()  # it has been handed to its decode worker, and waits for the transfer's outcome
    FINISHED = auto()  # it is forgotten as soon as no launched step uses its blocks


# Any status may also change to FINISHED, because a request can be cancelled or fail at any time.
TRANSITIONS: dict[Status, tuple[Status, ...]] = {
    Status.WAITING_FOR_GRAMMAR: (Status.WAITING, Status.WAITING_FOR_PREFILL, Status.WAITING_FOR_MIGRATION),
    Status.WAITING: (Status.RUNNING, Status.FETCHING),
    Status.FETCHING: (Status.WAITING,),
    Status.WAITING_FOR_PREFILL: (Status.RESERVED, Status.WAITING_FOR_BLOCKS),
    Status.WAITING_FOR_BLOCKS: (Status.RECEIVING,),
    Status.WAITING_FOR_MIGRATION: (Status.RECEIVING,),
    # Different threads report an offer and a transfer's end, so the end can be heard first.
    Status.RESERVED: (Status.RECEIVING, Status.WITHDRAWING, Status.RUNNING),
    # The whole KV can arrive before the sender hears of the withdrawal. The request then runs after all.
    Status.WITHDRAWING: (Status.WAITING_FOR_PREFILL, Status.WAITING_FOR_BLOCKS, Status.RUNNING),
    Status.RECEIVING: (Status.RUNNING,),
    Status.RUNNING: (Status.SENDING, Status.MIGRATING, Status.PREEMPTED),
    Status.PREEMPTED: (Status.WAITING,),
    Status.MIGRATING: (Status.RUNNING,),
    Status.SENDING: (),
    Status.FINISHED: (),
}

WAITING_STATUSES = frozenset(
    {
        Status.WAITING_FOR_GRAMMAR,
        Status.WAITING,
        Status.WAITING_FOR_PREFILL,
        Status.WAITING_FOR_BLOCKS,
        Status.WAITING_FOR_MIGRATION,
    }
)

# The stage that metrics and logs show for each status. RUNNING is "prefill" until the first output, and
# "decode" after it.
STAGES: dict[Status, WorkerStage] = {
    Status.WAITING_FOR_GRAMMAR: "grammar",
    Status.WAITING: "queue",
    Status.WAITING_FOR_PREFILL: "expect",
    Status.WAITING_FOR_BLOCKS: "room",
    Status.WAITING_FOR_MIGRATION: "expect",
    Status.FETCHING: "fetch",
    Status.RESERVED: "expect",
    Status.WITHDRAWING: "queue",
    Status.RECEIVING: "receive",
    Status.PREEMPTED: "queue",
    Status.MIGRATING: "move",
    Status.SENDING: "send",
}


def is_legal(old: Status, new: Status) -> bool:
    if new is Status.FINISHED:
        return old is not Status.FINISHED
    return new in TRANSITIONS[old]
