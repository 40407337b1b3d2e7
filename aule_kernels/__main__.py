import sys

from aule_kernels.cli import main

sys.exit(main())
