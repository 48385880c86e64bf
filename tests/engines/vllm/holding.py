import os
import time
from pathlib import Path


def hold(name):
    """Waits until the test makes a file of that name."""
    print(f"holding {name} {os.getpid()}", flush=True)
    while not Path(os.environ["FAULT_FOLDER"], name).exists():
        time.sleep(0.1)
