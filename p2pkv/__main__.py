"""`python -m p2pkv` is the `p2pkv` command."""

from p2pkv.cli.main import main

main()
