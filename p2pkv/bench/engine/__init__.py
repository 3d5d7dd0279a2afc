"""`p2pkv bench engine`: prefill, decode and the proxy, each beside a baseline measured in the same run."""
