"""Send a tensor, a model's weights and some KV blocks to another process, on a GPU if there is one.

python examples/transfer.py
"""

import multiprocessing

import torch

from p2pkv.transfer import Span, TensorExchange, TransferEngine

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NUM_LAYERS = 4
NUM_BLOCKS = 8
NUM_TOKENS = 40
ROW_SIZE = 8  # the numbers that one token has in one layer


def example_data():
    """Both processes make the same data, so that the receiver can check what it gets."""
    torch.manual_seed(0)
    greeting = torch.randn(3, 5).to(DEVICE)
    kv = torch.randn(NUM_LAYERS, NUM_TOKENS, ROW_SIZE).to(DEVICE)
    return greeting, kv


def example_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Embedding(100, 8), torch.nn.Linear(8, 100)).to(DEVICE)


def token_rows(block_table, block_size):
    """Where each token lies in a layer whose blocks are laid end to end."""
    return [block_table[token // block_size] * block_size + token % block_size for token in range(NUM_TOKENS)]


def send(pipe):
    greeting, kv = example_data()
    block_size = 16
    block_table = [7, 2, 5]
    cache = torch.zeros(NUM_LAYERS, NUM_BLOCKS, block_size, ROW_SIZE, device=DEVICE)
    cache.flatten(1, 2)[:, token_rows(block_table, block_size)] = kv

    with TransferEngine("sender", device=DEVICE) as engine:
        tensors = TensorExchange(engine)
        pool = engine.register(cache)
        pipe.send(engine.address)
        engine.add_peer("receiver", pipe.recv())

        tensors.put("receiver", "weights", example_model(seed=1).state_dict(), timeout=60)
        tensors.put("receiver", "greeting", greeting, timeout=60)
        span = Span(pool, block_table, 0, NUM_TOKENS)
        engine.send("receiver", "request-1", [span], note=b"first token: 42").wait(60)
        pipe.send(engine.links()[0])  # for the receiver to print


def receive(pipe):
    greeting, kv = example_data()
    block_size = 32  # it need not be the sender's
    block_table = [3, 0]
    cache = torch.zeros(NUM_LAYERS, NUM_BLOCKS, block_size, ROW_SIZE, device=DEVICE)

    with TransferEngine("receiver", device=DEVICE) as engine:
        tensors = TensorExchange(engine)
        pool = engine.register(cache)
        pipe.send(engine.address)
        engine.add_peer("sender", pipe.recv())

        model = example_model(seed=2)
        tensors.get("sender", "weights", timeout=60, out=model.state_dict())
        print("weights:", all(map(torch.equal, model.parameters(), example_model(seed=1).parameters())))
        print("tensor:", torch.equal(tensors.get("sender", "greeting", timeout=60), greeting))
        span = Span(pool, block_table, 0, NUM_TOKENS)
        note = engine.receive("sender", "request-1", [span]).wait(60)
        print("blocks:", torch.equal(cache.flatten(1, 2)[:, token_rows(block_table, block_size)], kv), note)
        link = pipe.recv()
        print(f"sent over {link.transport}: {link.reason}")


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    receiver_pipe, sender_pipe = context.Pipe()
    sender = context.Process(target=send, args=(sender_pipe,))
    sender.start()
    receive(receiver_pipe)
    sender.join()
