"""The processes of one worker. Rank 0 is the leader and makes every decision. The others follow it."""
