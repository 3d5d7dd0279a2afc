"""What processes say to each other, and the state machines of a transfer. No I/O happens here."""
