"""Networking that every daemon shares: ZMQ sockets, addresses and the cluster key."""
