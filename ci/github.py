"""Prints the outputs that tell the GitHub workflow which targets to run, and where. It needs no package installed.

python3 ci/github.py [CARD_TARGET ...]
"""

import json
import sys
import tomllib
from pathlib import Path


def outputs(cards: list[str]) -> str:
    targets = tomllib.loads(Path(__file__).with_name("targets.toml").read_text(encoding="utf-8-sig"))["targets"]
    listed = [name for name, target in targets.items() if "card" in target]
    if unknown := [name for name in cards if name not in listed]:
        sys.exit(f"GPU_TARGETS: expected some of {' '.join(listed)}, got {unknown[0]}")
    names = [name for name in targets if name not in listed or name in cards]
    jobs = [{"target": name, "runner": ["self-hosted", name] if name in cards else "ubuntu-latest"} for name in names]
    return f"jobs={json.dumps(jobs)}\nnames={' '.join(names)}"


if __name__ == "__main__":
    print(outputs(" ".join(sys.argv[1:]).replace(",", " ").split()))
