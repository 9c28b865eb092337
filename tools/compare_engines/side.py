"""One engine of a comparison: `python -m tools.compare_engines.side ENGINE ARGUMENTS_JSON FOLDER`.

FOLDER's parent has the model's config. It writes outputs.json once it is warm, waits for a line on stdin, and then
writes timings.json.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from . import in_sglang, in_vllm, workload

ENGINES: dict[str, Any] = {"sglang": in_sglang, "vllm": in_vllm}


def main(name: str, arguments: str, folder: str) -> None:
    with contextlib.closing(ENGINES[name].Engine(Path(folder).parent, json.loads(arguments))) as engine:
        _publish(Path(folder, "outputs.json"), workload.outputs(engine))
        if sys.stdin.readline():
            _publish(Path(folder, "timings.json"), workload.timings(engine))


def _publish(path: Path, result: object) -> None:
    path.with_suffix(".part").write_text(json.dumps(result))
    path.with_suffix(".part").rename(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
