"""`python -m ddpkit`."""

from ddpkit.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
