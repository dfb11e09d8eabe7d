"""The worker process: it reads a parcel and then requests, and writes a trial for each."""

import os
import pickle
import sys
import threading
import time
from contextlib import suppress

import psutil

from workbench.tuning.parcel import evaluator_from


def _end_with(parent: int) -> None:
    """A candidate may never return to read that the parent has gone."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)


def main() -> None:
    # What the user's function prints must not get into the replies.
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        try:
            evaluate = evaluator_from(pickle.load(requests))
        except Exception as error:
            return reply(f"{type(error).__name__}: {error}")
        reply(None)
        while True:
            reply(evaluate(pickle.load(requests)))
    except (EOFError, BrokenPipeError):
        return None


if __name__ == "__main__":
    main()
