"""For --tool-parser-plugin: the API server reads a FIFO before it starts any other process."""

import os
from pathlib import Path


def read_settings(fifo):
    print(f"holding server {os.getpid()}", flush=True)
    fifo.read_bytes()
    fifo.unlink()  # vLLM loads the plugin twice.


if (path := Path(os.environ["FAULT_FOLDER"], "settings.fifo")).exists():
    read_settings(path)
