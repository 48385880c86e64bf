"""What a loop's source says of its work. Only a loop that provably keeps nothing may lose its progress."""

import pytest

from initwatch._sources.source_context import around

WORK = {
    "a list of prompts": "for prompt in prompts:\n    out.write(ask(prompt))",
    "a range": "for step in range(100):\n    ask(step)",
    "a counter": "while done < total:\n    results.append(ask(items[done]))\n    done += 1",
    "a list that is drained": "while prompts:\n    ask(prompts.pop())",
    "an iterator": "while True:\n    item = next(items)\n    ask(item)",
    "pages": "while cursor:\n    page = fetch(cursor)\n    rows.extend(page.rows)\n    cursor = page.next",
    "answers by key": "for key in keys:\n    answers[key] = ask(key)",
    "a stream": "while chunk := answer.read(4096):\n    out.write(chunk)",
    "a helper that keeps": "def step():\n    results.append(ask())\nwhile not is_done():\n    step()",
    "an unknown call": "while not is_done():\n    trainer.step()",
}
POLLS = {
    "a status": "while ask() != 'ready':\n    print('waiting')",
    "a file": "while not os.path.exists(flag):\n    pass",
    "a retry": "while True:\n    try:\n        link.connect(address)\n        break\n    except OSError:\n        pass",
    "attempts": "for attempt in range(10**6):\n    if ask().ok:\n        break",
}


def work_of(loop):
    source = f"{loop}\n    time.sleep(1)\n"
    return around(source, source.count("\n")).loop.work


@pytest.mark.parametrize("name", WORK)
def test_no_shape_of_work_is_taken_for_polling(name):
    assert work_of(WORK[name]) != "none"


@pytest.mark.parametrize("name", POLLS)
def test_a_loop_that_asks_the_same_and_keeps_nothing_is_polling(name):
    assert work_of(POLLS[name]) == "none"
