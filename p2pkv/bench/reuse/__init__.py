"""`p2pkv bench reuse`: how much of a prompt is reused across the fleet, and what that costs."""
