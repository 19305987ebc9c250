"""python -m maxdata SUBCOMMAND ..."""

from maxdata.cli import main

if __name__ == "__main__":
    main()
