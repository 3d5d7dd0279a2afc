"""The proxy's decisions: who is in the fleet, where a request goes, and when it has ended."""
