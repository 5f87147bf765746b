"""`python -m jsparse`."""

from jsparse.cli.main import main

main()
