"""ZMQ sockets and addresses."""
