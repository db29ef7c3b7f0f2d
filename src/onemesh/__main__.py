import sys

from onemesh.cli.main import main

sys.exit(main())
