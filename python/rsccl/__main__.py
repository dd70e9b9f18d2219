import sys

from rsccl._cli import main

sys.exit(main())
