"""Small jobs that stall on request, and a client for what `--metrics` serves."""

import http.client

from prometheus_client.parser import text_string_to_metric_families

from tests.integrations.watched import HOLD

# A lone rank that sticks in a phase each time it is told to, until it is released.
STICKS = f"""{HOLD}
import initwatch
with initwatch.arm(0, world_size=1):
    while True:
        with initwatch.pause():
            told = input()
        if told == "raise":
            raise ValueError("$(touch injected) `touch injected`")
        if told == "end":
            break
        with initwatch.phase("load /secret/shard 7"):
            hold()
"""


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    finally:
        connection.close()


def metrics(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def metrics_port(job):
    return int(job.expect(r"metrics are at http://127.0.0.1:(\d+)/metrics")[1])
