import http.server
import socket
import threading

import pytest

from initwatch._cli.ready_url import ReadyUrl
from tests.integrations.watched import PYTHON, free_port, report, run
from tests.jobs import is_witness, shared_states, until


@pytest.fixture
def server():
    class Health(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append((self.path, self.headers["Authorization"]))
            self.send_response(self.server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Health) as running:
        running.status, running.asked, running.place = 503, [], f"127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.02,)).start()
        yield running
        running.shutdown()


def test_ranks_are_watched_until_the_url_answers_and_no_longer(jobs, server):
    source = "input()"
    options = ["--ready-url", f"http://{server.place}/health"]
    job = run(jobs, PYTHON, "-c", source, period=0.5, options=options, env={"RANK": 0, "WORLD_SIZE": 1})
    job.expect("initialization has not completed after .* rank 0")
    assert len(jobs.survivors()) == 4  # initwatch, its bystander, the witness and the rank.
    (witness,) = filter(is_witness, jobs.survivors())
    server.status = 404
    job.expect("answers 404, which does not count as ready")
    server.status = 200
    job.expect("initialization completed after")
    until(
        lambda: report(jobs)["state"] == "ready" and not shared_states(witness.pid), "the witness to let go"
    )
    job.tell()
    job.finish()
    until(lambda: not jobs.survivors())


def test_a_command_that_sticks_before_any_rank_is_a_stall(jobs, server):
    job = run(jobs, "cat", period=0.2, options=["--ready-url", f"{server.place}/health"])
    job.expect(r"initialization has not completed after .* STALLED: cat \(pid \d+\) is stuck")


@pytest.mark.parametrize(
    ("status", "ready"), [(200, True), (204, True), (307, True), (404, False), (503, False)]
)
def test_only_a_good_status_is_an_answer(server, monkeypatch, status, ready):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    server.status = status
    url = ReadyUrl(f' "HTTP://me:p%40ss@{server.place}/a b?x=1" ')
    assert url.answers() is ready
    assert server.asked == [("/a%20b?x=1", "Basic bWU6cEBzcw==")]
    assert url.shown == f"http://{server.place}/a b"


def test_a_tcp_port_answers_once_it_listens():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = ReadyUrl(f"tcp://0.0.0.0:{listener.getsockname()[1]}")
        assert not url.answers()
        listener.listen()
        assert url.answers()


@pytest.mark.parametrize(
    "text", ["", "health", "tcp://host", "http://:80", "http://host:99999", "http://a b/", "http://[/"]
)
def test_what_is_no_url_is_refused(text):
    with pytest.raises(ValueError, match="--ready-url"):
        ReadyUrl(text)
