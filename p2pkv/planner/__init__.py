"""`p2pkv profile` measures a worker, and `p2pkv plan` simulates whole fleets of such workers."""
