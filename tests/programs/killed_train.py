"""Runs one command again and again, and kills it each time at a later step of its work."""

import os
import signal
import sys
from pathlib import Path

from deel_style_lip.data import npz
from deel_style_lip.user_io import files
from deel_style_lip_cli import printing, train  # noqa: F401 - so that each run need not import it
from deel_style_lip_cli.main import main

# Each is a function, the file that it is for, and whether the kill comes before or after it.
STEPS = [(npz._Array, "_next", "", "after")]
STEPS += [(files, "_move", "backup.npz", when) for when in ("before", "after") * 2]
STEPS += [(printing, "figures", "", "before")]
STEPS += [
    (files, "_move", name, when)
    for name in ("model.keras", "saved_model", "certified.png")
    for when in ("before", "after")
]
STEPS += [(Path, "unlink", "backup.npz", "before")]


def kill_at(owner, name, file, when):
    real = getattr(owner, name)

    def fatal(*arguments, **options):
        due = str(arguments[0]).endswith(file)
        result = None if due and when == "before" else real(*arguments, **options)
        if due:
            sys.stdout.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, fatal)


if __name__ == "__main__":
    for number, step in enumerate([*STEPS, None]):
        if (child := os.fork()) == 0:  # safe, since TensorFlow has not started its threads
            step and kill_at(*step)
            status = main(sys.argv[1:])
            sys.stdout.flush()
            os._exit(status)
        print("STEP", number, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
