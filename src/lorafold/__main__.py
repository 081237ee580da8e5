"""The entry point of the `lorafold` command, and of `python -m lorafold`."""

import sys


def main() -> None:
    """Runs the command line. A Ctrl-C while that is still being imported ends it quietly too."""
    try:
        from lorafold import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
