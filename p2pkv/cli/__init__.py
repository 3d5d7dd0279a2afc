"""The `p2pkv` command. Heavy modules are imported by the commands that need them, so `--help` is quick."""
