"""`p2pkv bench transfer`: one request's KV between two processes, beside each transport's limit."""
