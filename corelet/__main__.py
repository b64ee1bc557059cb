import sys

from corelet.cli import main

sys.exit(main())
