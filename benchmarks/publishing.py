"""What the benchmarks share. Figures go into the docs between marker comments, so that they stay current."""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}


def cell(result):
    return result.get("failure") or f"{result['seconds']:.3g} s, {result['peak'] / 1e9:.2g} GB"


def verdict(met):
    return "met" if met else "**missed**"


def peak_bytes():
    if sys.platform == "linux":
        # Unlike getrusage's figure, this one is not inherited from the parent process.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def data_folder(description, cases=()):
    """From the command line: where the inputs are kept, and any cases that were named."""
    parser = argparse.ArgumentParser(description=description)
    if cases:
        parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--data", type=Path, default=ROOT / "benchmarks" / "data", help="where the inputs are kept")
    arguments = parser.parse_args()
    arguments.data.mkdir(exist_ok=True)
    return arguments.data.absolute(), getattr(arguments, "cases", [])


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def publish(page, name, text):
    path, opening, closing = ROOT / page, f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = path.read_text(encoding="utf-8").split(opening)
    path.write_text(f"{before}{opening}\n{text}\n{closing}{rest.split(closing)[1]}", encoding="utf-8")


def python_for(contestant):
    """Some peers have no build for our Python. Whatever their processes import must therefore not import steelyard."""
    return sys.executable if contestant == "steelyard" else os.environ.get("PEERS_PYTHON", sys.executable)


def in_own_process(module, *arguments, seconds=150):
    """What the module's `contest` prints last, as JSON. The first argument names the contestant."""
    command = [python_for(arguments[0]), "-c", f"import sys; from {module} import contest; contest(*sys.argv[1:])"]
    try:
        done = subprocess.run(
            [*command, *map(str, arguments)], cwd=ROOT, env=ENVIRONMENT, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return {"failure": f"over {seconds} s", "seconds": math.inf}
    if done.returncode:
        print(done.stderr.decode()[-1500:], file=sys.stderr)
        return {"failure": "failed", "seconds": math.inf}
    return json.loads(done.stdout.splitlines()[-1])
