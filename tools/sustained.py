"""`portable-nsa bench` with 150 replays to a timing and no rest, so that heavy rows run at the card's power limit.

python -m tools.sustained [the options of bench]
"""

import sys
from unittest import mock

from portable_nsa.bench import timing
from portable_nsa.cli import main

if __name__ == "__main__":
    with mock.patch.multiple(timing, REPEATS=150, REST=0, BURST_MS=1e6):
        sys.exit(main(["bench", *sys.argv[1:]]))
