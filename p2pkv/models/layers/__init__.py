"""The layers that all families share. Each holds one rank's weights and computes with `p2pkv.ops`."""
