"""`p2pkv bench engine`: each phase and the proxy, beside a floor measured in the same run."""
