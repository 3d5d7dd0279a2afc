"""`p2pkv bench isolation`: what one client's worst request does to another client's stream."""
