import random

import pytest

import initwatch
from initwatch._base.settings import Settings, make_ticket, parse_address, parse_period, parse_ticket
from tests.jobs import FUZZ_ROUNDS

PERIOD_NAMES = [
    "INITWATCH_STALL_WARN_SEC",
    "TRTLLM_INITWATCH_STALL_WARN_SEC",
    "TRTLLM_WORKER_INIT_STALL_WARN_SEC",
]


@pytest.mark.parametrize("name", PERIOD_NAMES)
def test_periods_as_people_type_them(name):
    typed = {"90": 90, "1.5": 1.5, "90s": 90, "10m": 600, "1h": 3600, " 90 ": 90, '"10m"': 600,
             "' 2 S'\r": 2, "\ufeff30": 30,
             "\u201c5\u201d": 5, "": 600, "  ": 600, '""': 600, "0": 0, "-1": 0, "0.05": 0.05}  # fmt: skip
    assert {text: Settings({name: text}).period() for text in typed} == typed


@pytest.mark.parametrize(
    "text", ["nan", "inf", "-inf", "1e999", "soon", "5ms", "1_000", "1,5", "0.049", "s", "\u0663"]
)
@pytest.mark.parametrize("name", PERIOD_NAMES)
def test_a_bad_period_raises_in_rank_and_proxy_and_names_its_variable(monkeypatch, name, text):
    """TensorRT-LLM PR 16973: with `nan` as the period, every rank dumped its stacks without sleeping."""
    monkeypatch.setenv(name, text)
    for start in (lambda: initwatch.arm(0), lambda: initwatch.Monitor(1)):
        with pytest.raises(ValueError, match=f"^{name}="):
            start()


def test_an_argument_beats_initwatch_which_beats_trtllm():
    environ = dict(zip(PERIOD_NAMES, "123", strict=True))
    assert Settings(environ).period(9) == 9
    assert [Settings(dict(list(environ.items())[skip:])).period() for skip in range(4)] == [1, 2, 3, 600]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: initwatch.arm(-1), ValueError, "rank=-1"),
        (lambda: initwatch.arm("2"), TypeError, "rank='2'"),
        (lambda: initwatch.arm(4, world_size=4), ValueError, "outside a world of size 4"),
        (lambda: initwatch.arm(0, stall_warn_sec=float("nan")), ValueError, "stall_warn_sec"),
        (lambda: initwatch.arm(0, witness="fibre"), ValueError, "process, thread"),
        (lambda: initwatch.arm(0, monitor="tcp://127.0.0.1:5"), ValueError, "Monitor.ticket"),
        (lambda: initwatch.arm(0, logger="name"), TypeError, "logger="),
        (lambda: initwatch.phase(len), TypeError, "takes a name"),
        (lambda: initwatch.phase("load", stall_warn_sec=True), ValueError, "stall_warn_sec"),
        (lambda: initwatch.fail("oops"), TypeError, "takes the exception"),
        (lambda: initwatch.add_status_provider("text"), TypeError, "status provider"),
        (lambda: initwatch.Monitor(0), ValueError, "world_size=0"),
        (lambda: initwatch.Monitor(10**9), ValueError, "above the limit"),
        (lambda: initwatch.Monitor(1, listen="somewhere"), ValueError, "tcp://HOST:PORT"),
        (lambda: initwatch.Monitor(1, ready_check=True), TypeError, "ready_check="),
        (lambda: initwatch.Monitor(1, report_dir=__file__), ValueError, "is a file"),
    ],
)
def test_a_wrong_argument_raises_at_once(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_monitor_address_needs_its_token():
    with pytest.raises(ValueError, match="INITWATCH_TOKEN is not"):
        Settings({"INITWATCH_MONITOR": "tcp://127.0.0.1:5"}).monitor()


def test_addresses_as_people_type_them():
    assert parse_address(" 'node-7.local:5000' ", "x") == "tcp://node-7.local:5000"
    assert parse_address("TCP://[::1]:5000/", "x") == "tcp://[::1]:5000"
    assert parse_address("tcp://*:*", "x", listening=True) == "tcp://*:0"


def test_a_ticket_round_trips_and_an_error_never_shows_its_token():
    ticket = make_ticket("tcp://127.0.0.1:5", 1.5, "se#cret")
    assert parse_ticket(ticket) == ("tcp://127.0.0.1:5", 1.5, "se#cret")
    with pytest.raises(ValueError, match="not an address") as raised:
        parse_address(ticket, "INITWATCH_MONITOR")
    assert "cret" not in str(raised.value)


def test_fuzzed_settings_give_a_value_or_a_clear_error():
    chance = random.Random(1)
    pieces = [*"0123456789.-+esmh'\" :#[]*/\0\n\u0661\udcff", "nan", "tcp://", "9" * 400]
    accepted = 0
    for _ in range(350 * FUZZ_ROUNDS):
        text = "".join(chance.choices(pieces, k=chance.randint(0, 6)))
        for parse in (parse_period, parse_address):
            try:
                value = parse(text, "NAME")
            except ValueError as error:
                assert str(error).startswith("NAME=")
            else:
                accepted += 1
                assert (
                    value.startswith("tcp://")
                    if parse is parse_address
                    else value == 0 or 0.05 <= value < 1e308
                )
    assert accepted > 500
