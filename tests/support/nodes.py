"""Transfer engines in processes of their own, driven from the test."""

import math
import os
import signal

import torch

from p2pkv.transfer import Span, TensorExchange, TransferEngine
from tests.support.cluster import wait_for
from tests.support.forks import context

POISON = -559038737
SHAPE = (4, 4096, 64)  # layers, tokens, 32-bit words in a row


def pattern(seed, tokens, shape=SHAPE):
    layers, _, words = shape
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(1 << 31), 1 << 31, (layers, tokens, words), generator=generator, dtype=torch.int32)


class Local:
    """The part of a node that runs in its own process.

    It writes and checks rows with plain indexing, so that the tests do not depend on our kernels.
    """

    def __init__(self, name, block_size, shape, settings):
        self.engine = TransferEngine(name, **settings)
        self.shape = shape
        self.block_size = block_size
        layers, tokens, words = shape
        self.rows = torch.full(shape, POISON, dtype=torch.int32, device=self.engine.device)
        self.pool = self.engine.register(self.rows.view(layers, tokens // block_size, block_size, words))
        self.transfers = {}

    def block_table(self, seed, tokens):
        """Random blocks, enough for this many tokens."""
        order = torch.randperm(self.pool.num_blocks, generator=torch.Generator().manual_seed(seed))
        return order[: math.ceil(tokens / self.block_size)].tolist()

    def row_indices(self, block_table, start, stop):
        return [
            block_table[token // self.block_size] * self.block_size + token % self.block_size
            for token in range(start, stop)
        ]

    def fill(self, seed, block_table, tokens):
        data = pattern(seed, tokens, self.shape).to(self.rows.device)
        self.rows[:, self.row_indices(block_table, 0, tokens)] = data

    def poison(self):
        self.rows.fill_(POISON)

    def holds_exactly(self, seed, block_table, start, stop):
        """Whether these tokens are the sender's, and every other word of the pool is still poison."""
        expected = torch.full(self.shape, POISON, dtype=torch.int32)
        expected[:, self.row_indices(block_table, start, stop)] = pattern(seed, stop, self.shape)[:, start:]
        return torch.equal(self.rows.cpu(), expected)

    def begin(self, verb, peer, key, block_table, start, stop, **extra):
        """Call the engine's `send`, `offer` or `receive` with one span."""
        span = Span(self.pool, block_table, start, stop)
        self.transfers[key] = getattr(self.engine, verb)(peer, key, [span], **extra)

    def accept(self, key, block_table, start, stop):
        self.transfers[key].accept([Span(self.pool, block_table, start, stop)])

    def withdraw(self, key):
        return self.transfers[key].withdraw().result(30)

    def on_transfer(self, key, method, *arguments):
        return getattr(self.transfers[key], method)(*arguments)

    def wait(self, key, timeout=60):
        return self.transfers[key].wait(timeout)

    def on_engine(self, method, *arguments):
        return getattr(self.engine, method)(*arguments)

    def address(self):
        return self.engine.address

    def make_exchange(self, **sizes):
        self.exchange = TensorExchange(self.engine, **sizes)

    def put(self, peer, name, tensor, **extra):
        self.exchange.put(peer, name, tensor.to(self.engine.device), **extra)

    def put_async(self, peer, name, tensor):
        tensor = tensor.to(self.engine.device, copy=True)
        self.transfers[name] = self.exchange.put_async(peer, name, tensor)
        tensor.zero_()  # the caller may reuse it at once

    def get(self, peer, name, timeout=60):
        tensor = self.exchange.get(peer, name, timeout)
        assert tensor.device == self.engine.device
        return tensor.cpu()

    def held_bytes(self):
        return self.exchange.held_bytes()

    def run(self, function, *arguments):
        return function(self, *arguments)


def _serve(pipe, *arguments):
    torch.set_num_threads(1)
    local = Local(*arguments)
    while True:
        method, arguments, keywords = pipe.recv()
        try:
            pipe.send((True, getattr(local, method)(*arguments, **keywords)))
        except Exception as error:
            pipe.send((False, error))


class Node:
    """An engine and its pool in another process. A method that `Node` lacks is called on its `Local`."""

    def __init__(self, name, block_size=16, shape=SHAPE, **settings):
        self.name = name
        self._pipe, child_pipe = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(child_pipe, name, block_size, shape, settings), daemon=True
        )
        self.process.start()
        child_pipe.close()

    def __getattr__(self, method):
        def call(*arguments, **keywords):
            self._pipe.send((method, arguments, keywords))
            succeeded, result = self._pipe.recv()
            if not succeeded:
                raise result
            return result

        return call

    def link_to(self, receiver):
        """Introduce the two, and return the link once it is open or has failed."""
        self.on_engine("add_peer", receiver.name, receiver.address())
        receiver.on_engine("add_peer", self.name, self.address())
        self.on_engine("open_link", receiver.name)

        def link_if_decided():
            link = self.link(receiver)
            return None if link.state == "opening" else link

        return wait_for(link_if_decided, "the link", 120)

    def link(self, receiver):
        return next(link for link in self.on_engine("links") if link.peer == receiver.name)

    def stats(self):
        return self.on_engine("stats")

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def transfer_and_check(sender, receiver, key, tokens, start=0, seed=1):
    """One whole transfer into a poisoned pool, checked word by word."""
    source = sender.block_table(seed, tokens)
    target = receiver.block_table(seed + 1, tokens)
    sender.fill(seed, source, tokens)
    receiver.poison()
    receiver.begin("receive", sender.name, key, target, start, tokens)
    sender.begin("send", receiver.name, key, source, 0, tokens, note=b"note")
    assert receiver.wait(key) == b"note"
    sender.wait(key)
    assert receiver.holds_exactly(seed, target, start, tokens)
