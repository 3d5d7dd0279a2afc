"""Prefill and decode in separate daemons. The only public Python API is `p2pkv.transfer`."""
