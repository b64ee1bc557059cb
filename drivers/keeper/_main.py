"""Starts the keeper: `python -I -S _main.py DIRECTORY [PIDFD]`.

PIDFD is that of an agent whose tasks are not to outlive it.

`_process` is imported under that bare name, since `corelet.drivers` would bring in trio and attrs.
"""

import importlib
import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    importlib.import_module("_process.start").main(sys.argv[1], *map(int, sys.argv[2:]))
