"""For each line of its input, run prepare.py in a new process with a quick captioner, and print that process's id."""

import os
import sys
import time
from pathlib import Path

import preparation.cutting  # noqa: F401  (imported once, for all the processes)
import prepare
from preparation import captioning, table

folder, calls = sys.argv[1], Path(sys.argv[2])


def describe(frames, seconds, instruction):
    time.sleep(0.02)
    with open(calls, "a") as file:
        file.write(".")
    return f"Grey {int(frames[0, 0, 0, 0])}."


captioning.load_captioner, captioning._token_counter = lambda name: describe, lambda: len
table._SAVE_SECONDS, table._SETTLE_SECONDS = 0.05, 0.02
for _ in sys.stdin:
    if (child := os.fork()) == 0:
        sys.stdout = sys.stderr
        prepare.main(["--data_root", folder])
        os._exit(0)
    print(child, flush=True)
    print(os.waitpid(child, 0)[1], flush=True)
