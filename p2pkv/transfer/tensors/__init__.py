"""Named tensors and state dicts between processes, built on the engine's public calls.

A put is one transfer, whose `label` describes the tensors and whose end is the put's end on both sides. The
tensors' bytes are laid end to end by `layout`. They either wait in the buffers of `pages`, or cross in
`chunks` once the receiver asks for them. `exchange` decides which.
"""

from p2pkv.transfer.tensors.exchange import TensorExchange

__all__ = ["TensorExchange"]
