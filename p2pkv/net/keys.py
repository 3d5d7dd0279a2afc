"""The cluster key, which every daemon and operator of one fleet shares."""

import hashlib
import os
from functools import cache
from typing import NamedTuple

import zmq
from zmq.utils import z85

from p2pkv.net.addresses import is_loopback
from p2pkv.protocol.errors import SetupError

VARIABLE = "P2PKV_CLUSTER_KEY"  # the key has no flag, because `ps` would show it
MIN_LENGTH = 16


class Keys(NamedTuple):
    """The CURVE key pair that every socket of a fleet uses.

    A handshake needs the listener's public key, which is never sent. So only a process that knows the
    cluster key can complete one.
    """

    public: bytes
    secret: bytes


def cluster_key() -> str | None:
    return os.environ.get(VARIABLE, "").strip() or None


@cache
def derive(key: str | None) -> Keys | None:
    if key is None:
        return None
    if len(key) < MIN_LENGTH:
        raise SetupError(f"a cluster key needs at least {MIN_LENGTH} characters; try `openssl rand -hex 32`")
    stretched_key = hashlib.scrypt(os.fsencode(key), salt=b"p2pkv", n=1 << 14, r=8, p=1, dklen=32)
    secret = z85.encode(stretched_key)
    return Keys(zmq.curve_public(secret), secret)


def require_key(host: str, insecure: bool) -> None:
    if not (is_loopback(host) or cluster_key() or insecure):
        raise SetupError(
            f"listening on {host} lets other machines in. Set {VARIABLE} to one secret on every daemon, "
            "or pass --insecure on a network that you trust."
        )
