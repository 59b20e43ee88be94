"""`python -m fastmc` is the `fastmc` command."""

import sys

from fastmc.cli import main

sys.exit(main())
