"""python -m maxdata.train CONFIG key=value ..."""

import sys

from maxdata.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
