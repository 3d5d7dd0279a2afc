"""What processes say to each other, and the state machines of membership and transfers. It does no I/O."""
