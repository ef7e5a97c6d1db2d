import sys


def main() -> None:
    """Run the command line."""
    try:  # around the import too, so that an early Ctrl-C prints no traceback
        from fedrac.cli import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
