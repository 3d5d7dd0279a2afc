"""Move a named tensor and some KV blocks between two processes, on a GPU if there is one.

python examples/transfer.py
"""

import multiprocessing

import torch

from p2pkv.transfer import Span, TensorExchange, TransferEngine

LAYERS, HEADS, TOKENS = 4, 8, 40


def run(name, peer, pipe):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)  # both sides know the data, so that the receiver can check it
    greeting, kv = torch.randn(3, 5).to(device), torch.randn(LAYERS, TOKENS, HEADS).to(device)

    with TransferEngine(name, device=device) as engine:
        tensors = TensorExchange(engine)
        block_size, blocks = (16, [7, 2, 5]) if name == "sender" else (32, [3, 0])  # they need not agree
        cache = torch.zeros(LAYERS, 8, block_size, HEADS, device=device)
        span = Span(engine.register(cache), blocks, 0, TOKENS)
        slots = [blocks[token // block_size] * block_size + token % block_size for token in range(TOKENS)]

        pipe.send(engine.address)
        engine.add_peer(peer, pipe.recv())

        if name == "sender":
            tensors.put(peer, "greeting", greeting, timeout=60)
            cache.flatten(1, 2)[:, slots] = kv
            engine.send(peer, "request-1", [span], note=b"first token: 42").wait(60)
            pipe.send(engine.links()[0])  # for the receiver to print
        else:
            print("tensor:", torch.equal(tensors.get(peer, "greeting", timeout=60), greeting))
            note = engine.receive(peer, "request-1", [span]).wait(60)
            print("blocks:", torch.equal(cache.flatten(1, 2)[:, slots], kv), note)
            link = pipe.recv()
            print(f"sent over {link.transport}: {link.reason}")


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    sender = context.Process(target=run, args=("sender", "receiver", theirs))
    sender.start()
    run("receiver", "sender", ours)
    sender.join()
