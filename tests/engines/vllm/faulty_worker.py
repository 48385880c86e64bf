"""Classes for --worker-cls, in which rank 1 meets one fault after another. The test releases each."""

import os
import signal
import time
from pathlib import Path

import cpu_worker
import torch
from vllm.model_executor.model_loader.weight_utils import get_lock

FOLDER = Path(os.environ["FAULT_FOLDER"])


class Worker(cpu_worker.Worker):
    def load_model(self, **options):
        if self.rank == 1:
            download_lock = get_lock("org/model", f"{FOLDER}/")
            print(f"will lock {download_lock.lock_file} as pid {os.getpid()}", flush=True)
            (FOLDER / "config.fifo").read_bytes()
            with download_lock:
                pass
            self.read_slowly(Path(self.model_config.model, "model.safetensors"))
        super().load_model(**options)

    def read_slowly(self, path):
        with open(path, "rb", 0) as weights:
            while weights.read(1 << 16):
                time.sleep(0.05)


class EarlyWorker(cpu_worker.Worker):
    def init_device(self):
        if self.rank == 1:
            self.wait_for_device()
        super().init_device()

    def wait_for_device(self):
        woken = []
        signal.signal(signal.SIGUSR1, lambda *_: woken.append(True))
        print(f"holding {os.getpid()}", flush=True)
        while not woken:
            time.sleep(0.1)

    def load_model(self, **options):
        if self.rank == 1:
            raise torch.OutOfMemoryError("tried to allocate 80 GiB")
        super().load_model(**options)
