"""A vLLM KV connector over `p2pkv.transfer`. Only connector.py and metrics.py import vLLM.

It has two sides, as vLLM's own connectors do. The scheduler side (scheduler.py) writes and checks the
`kv_transfer_params` of requests. At each step it passes connector metadata (metadata.py) to the worker side
(worker.py), which sends blocks on a prefill server (sender.py) and receives them on a decode server
(receiver.py).
"""


def __getattr__(name: str) -> type:
    # The class is imported on demand, so that the other modules work where vLLM is not installed.
    if name == "P2pkvConnector":
        from p2pkv.integrations.vllm.connector import P2pkvConnector

        return P2pkvConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
