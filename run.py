"""Runs a command in this checkout's own environment, which it sets up on first use.

python3 run.py steelyard --help
python3 run.py pytest
python3 run.py --extras bench python -m benchmarks.run
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PROGRAMS = HOME / ("Scripts" if os.name == "nt" else "bin")
EXTRAS_FOR = {"pytest": "test", "steelyard": "learners", "ruff": "lint", "mypy": "lint", "lint-imports": "lint"}


def install(extras):
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = HOME / f"installed-{extras or 'base'}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing steelyard into {HOME}; this happens once.", file=sys.stderr)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(HOME, with_pip=True)
    target = f"{ROOT}[{extras}]" if extras else str(ROOT)
    command = [PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-e", target]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(wanted)


def main(arguments):
    if sys.version_info < (3, 15):
        sys.exit("steelyard needs Python 3.15 or newer.")
    extras = None
    if arguments[:1] == ["--extras"]:
        extras, arguments = "".join(arguments[1:2]), arguments[2:]
    if not arguments:
        sys.exit(__doc__)
    install(extras or EXTRAS_FOR.get(arguments[0]))
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    if os.name == "nt":
        sys.exit(subprocess.call([PROGRAMS / arguments[0], *arguments[1:]]))
    os.execvp(arguments[0], arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
