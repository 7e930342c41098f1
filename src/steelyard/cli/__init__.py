"""The command line. It holds no statistics, and imports the library only once a command runs."""

import gc
import os
import signal
import sys
import time

from steelyard.contracts.errors import SteelyardError

STARTED = time.monotonic()


def main() -> None:
    # Searching half-imported libraries for garbage is a tenth of a small job's time.
    gc.disable()
    # BLAS is held to one thread anyway, and starting its idle pool takes time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Being told to stop unwinds the stack, so that scratch files and partial outputs are removed.
    for number in (getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]

    from steelyard.cli.commands import app

    try:
        try:
            app(prog_name="steelyard")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Whoever was reading has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SteelyardError, OSError) as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"steelyard: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()


def _stop(number: int, frame: object) -> None:
    # A second Ctrl-C must not cut the cleaning short.
    signal.signal(number, signal.SIG_IGN)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    sys.exit(128 + number)
