"""`p2pkv doctor`: whether this machine can run the daemons, and what to do if not."""
