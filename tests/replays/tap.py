"""Writes down what a witness reads and sends, as lines of JSON.

`record` puts this module into a copy of the package, so the product itself has no code for recording.
"""

import itertools
import json
import os
from collections import defaultdict
from time import monotonic

from initwatch._model.evidence import Snapshot
from initwatch._sources.reader import Reader
from initwatch._sources.sampler import Sampler
from initwatch._witness.monitor_client import MonitorClient

from .plain import encode, name_of

_CHANGED_AT_REST = ("threads", "progress", "returned")  # By `helpers.at_rest`, which a replay calls too.


class Tap:
    def __init__(self, path):
        self._path = path
        self._numbers = itertools.count()
        self._readings = {}  # By reader, those of the look that it is taking.
        self._looks = defaultdict(list)  # By pid, each look's name and evidence.

    def _write(self, event):
        with open(self._path, "ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")

    def look(self, look, sampler, order, watcher=None):
        began = monotonic()
        readings = self._readings[sampler.read] = []
        evidence = look(sampler, order, watcher)
        del self._readings[sampler.read]
        name = f"{os.getpid()}-{next(self._numbers)}"
        self._looks[sampler.pid].append((name, evidence))
        self._write(
            {"look": name, "at": began, "pid": sampler.pid, "sampler": id(sampler), "order": encode(order),
             "has_watcher": watcher is not None, "readings": readings}
        )  # fmt: skip
        return evidence

    def call(self, call, reader, limit, probe, what, given):
        def note(answer):
            ended = monotonic()
            self._readings.get(reader, []).append([name_of(probe), encode(list(what)), ended, encode(answer)])

        try:
            value = call(reader, limit, probe, what, given)
        except OSError as error:
            note(error)
            raise
        note(value)
        return value

    def send_if_due(self, send_if_due, client, now, build):
        built = []
        send_if_due(client, now, lambda: built.append(build()) or built[0])
        for snapshot in built:
            self._write({"at": monotonic(), **self._beyond_its_look(snapshot)})

    def _beyond_its_look(self, snapshot, is_helper=False):
        """The look that a snapshot rests on, and the fields that the witness has added to it."""
        looks = reversed(self._looks[snapshot.pid])
        found = (look for look in looks if is_helper or look[1].threads is snapshot.threads)
        name, evidence = next(found, (None, Snapshot(-2)))
        left_out = ("helpers", *_CHANGED_AT_REST * is_helper)
        added = {
            field: encode(getattr(snapshot, field))
            for field in Snapshot.__struct_fields__
            if field not in left_out and getattr(snapshot, field) != getattr(evidence, field)
        }
        helpers = [self._beyond_its_look(helper, is_helper=True) for helper in snapshot.helpers]
        return {"rests_on": name, "snapshot": added, "helpers": helpers}


def install(path):
    tap = Tap(path)

    def wrap(kind, name, wrapper):
        wrapped = getattr(kind, name)
        setattr(kind, name, lambda *arguments: wrapper(wrapped, *arguments))

    wrap(Sampler, "look", tap.look)
    wrap(Reader, "_call", tap.call)
    wrap(MonitorClient, "send_if_due", tap.send_if_due)
