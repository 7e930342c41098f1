"""The command line. It holds no statistics, and imports the library only once a command runs."""

import os
import signal
import sys

from steelyard.contracts.errors import SteelyardError


def main() -> None:
    from steelyard.cli.commands import app

    # Being told to stop unwinds like Ctrl-C, so that scratch files and partial outputs are removed.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, frame: sys.exit(128 + number))
    # BLAS is held to one thread anyway, and starting its idle pool takes time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="steelyard")
    except SteelyardError as error:
        print(f"steelyard: {error}", file=sys.stderr)
        sys.exit(2)
