"""`python -m feelscope`, for a checkout that is not installed."""

from feelscope.cli.main import main

main(prog_name="feelscope")
