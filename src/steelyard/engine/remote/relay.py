"""A forked worker cannot use Polars, so it hands its tasks to a fresh process, which ends when the worker does."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import cache
from typing import Any

_lock = threading.Lock()


@cache
def _helper(worker: int) -> subprocess.Popen[bytes]:
    # Unlike multiprocessing's spawn, this does not run the user's script again.
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def relayed(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with _lock:
            helper = _helper(os.getpid())
            assert helper.stdin and helper.stdout
            pickle.dump((function, arguments), helper.stdin)
            helper.stdin.flush()
            answer, error = pickle.load(helper.stdout)  # noqa: S301
    except (EOFError, OSError) as lost:
        raise BrokenExecutor("a worker's process ended") from lost
    if error:
        raise error
    return answer


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    # What a user's function prints must not be taken for an answer.
    os.dup2(2, 1)
    try:
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)  # noqa: S301
            try:
                outcome: tuple[Any, Exception | None] = function(*arguments), None
            except Exception as error:
                outcome = None, error
            pickle.dump(outcome, answers)
            answers.flush()
    except EOFError, BrokenPipeError, KeyboardInterrupt:
        os._exit(0)
