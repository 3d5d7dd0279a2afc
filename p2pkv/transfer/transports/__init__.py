"""The three transports. Each is a pair of ends that move bytes; `link` drives them all alike."""
