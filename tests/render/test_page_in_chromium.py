"""The page as a real browser lays it out. It allows no script, so one in a frame around it takes the measures."""

import html
import json
import os
import re
import shutil

import pytest

from initwatch._output import page
from tests.render.startups import startup

pytestmark = pytest.mark.system
MARKUP = "<img src=x onerror=alert(1)><b>\"'</div></pre></style><script>document.title='run'</script>"
MEASURE = """<!doctype html><body><pre id="out"></pre>
<iframe src="page.html" style="width:%dpx;height:900px;border:0" onload="
  const page = this.contentDocument, root = page.documentElement, style = this.contentWindow.getComputedStyle;
  const all = selector => [...page.querySelectorAll(selector)], box = each => each.getBoundingClientRect();
  out.textContent = JSON.stringify({
    title: page.title, verdict: page.querySelector('h1').textContent, text: page.body.innerText,
    tags: [...new Set(all('*').map(each => each.localName))],
    fetched: this.contentWindow.performance.getEntriesByType('resource').length,
    tops: ['header', '#timeline', '#time', '#stacks'].flatMap(all).map(each => box(each).top),
    marked: all('.row.marked').map(each => [each.dataset.rank, box(each).bottom]),
    bars: all('.row.marked .bar').map(each => [each.title, box(each).width]),
    overflow: root.scrollWidth - root.clientWidth, height: root.scrollHeight,
    colours: [style(page.body).color, style(page.body).backgroundColor],
  })"></iframe>"""


@pytest.fixture
def look(jobs, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not installed: run .ci/install-chromium")

    def measured(report, *, dark=False, width=1200):
        (tmp_path / "page.html").write_text(page.render(report), encoding="utf-8")
        (tmp_path / "frame.html").write_text(MEASURE % width)
        quiet = "gpu", "quic", "background-networking", "component-update", "sync"
        output = jobs.start(
            chromium, "--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet),
            *["--no-sandbox"] * (os.geteuid() == 0), "--host-resolver-rules=MAP * ~NOTFOUND",
            f"--user-data-dir={tmp_path}/profile", "--allow-file-access-from-files",
            f"--blink-settings=preferredColorScheme={int(not dark)}", "--dump-dom", (tmp_path / "frame.html").as_uri(),
        ).finish()  # fmt: skip
        return json.loads(html.unescape(re.search(r'<pre id="out">(.*?)</pre>', output, re.S)[1]))

    return measured


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


@pytest.mark.parametrize(
    ("size", "odd", "stalled", "dark"),
    [(4, 2, True, False), (4, 2, False, True), (4000, 2717, True, True), (4000, 2717, False, False)],
)
def test_the_straggler_is_on_the_first_screen(look, size, odd, stalled, dark):
    seen = look(startup(size, odd, stalled=stalled), dark=dark)
    assert seen["verdict"].startswith(f"rank {odd} is stuck" if stalled else "Ready after 9 min 21 s")
    [(rank, bottom)] = seen["marked"]
    assert int(rank) == odd and bottom < 700
    assert max(seen["bars"], key=lambda bar: bar[1])[0].startswith("warmup" if stalled else "load_weights")
    assert seen["tops"] == sorted(seen["tops"]) and len(seen["tops"]) == 3 + stalled
    assert seen["overflow"] == seen["fetched"] == 0 and seen["height"] < 2000
    text, background = map(brightness, seen["colours"])
    assert (text - background if dark else background - text) > 0.7


def test_markup_in_names_stays_text_even_on_a_phone(look):
    seen = look(startup(4, 2, stalled=True, phase=MARKUP, path=f"/{MARKUP * 3}/a.py"), width=390)
    assert not {"img", "script"} & set(seen["tags"]) and seen["title"].startswith("initwatch: rank 2")
    assert MARKUP in seen["verdict"] and f'File "/{MARKUP * 3}/a.py"' in seen["text"]
    assert any(title.startswith(MARKUP) for title, _ in seen["bars"])
    assert seen["overflow"] == seen["fetched"] == 0
