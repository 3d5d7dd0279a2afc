"""A vLLM KV connector over `p2pkv.transfer`. Only `connector` and `metrics` import vLLM.

`planner` runs in vLLM's scheduler. `mover` runs in its worker, with `holder` and `loader`.
"""


def __getattr__(name: str) -> type:
    # On demand, so that the other modules can be imported where there is no vLLM.
    if name == "P2pkvConnector":
        from p2pkv.integrations.vllm.connector import P2pkvConnector

        return P2pkvConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
