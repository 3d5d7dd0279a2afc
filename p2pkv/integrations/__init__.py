"""Adapters that let other inference servers transfer their KV through `p2pkv.transfer`."""
