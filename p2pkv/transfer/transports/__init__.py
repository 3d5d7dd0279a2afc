"""The three transports. Each has a send endpoint and a receive endpoint, which a link drives."""
