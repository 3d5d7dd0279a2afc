"""The `p2pkv` command.

Each command imports heavy modules such as torch only when it runs, so `--help` and `--version` are quick.
"""
