"""For --tool-parser-plugin: the API server reads a FIFO before it starts any other process."""

import os
from pathlib import Path


def read_settings():
    print(f"holding server {os.getpid()}", flush=True)
    Path(os.environ["FAULT_FOLDER"], "settings.fifo").read_bytes()


read_settings()
