"""`python -m oddfleet` is the `oddfleet` command."""

from oddfleet.cli import main

if __name__ == "__main__":
    main()
