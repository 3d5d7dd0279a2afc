"""Adapters that let other servers move their KV through `p2pkv.transfer`."""
