"""ZMQ sockets, addresses and the cluster key."""
