"""`python -m lsqfront`."""

from lsqfront.cli import main

if __name__ == "__main__":
    main()
