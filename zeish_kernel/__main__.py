import sys

from zeish_kernel.cli import main

sys.exit(main())
