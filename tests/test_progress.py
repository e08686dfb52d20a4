import io
import re
import sys
from types import SimpleNamespace

import pytest

from jaxrl_offline import progress
from jaxrl_offline.progress import progress_bar

TITLE = "[/b] :smile: {x}"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("show", [True, False])
def test_a_days_job_writes_a_few_plain_lines_to_its_log(show, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    seconds = iter(range(0, 10**6, 20))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    with progress_bar(show, desc=TITLE, total=4400, unit="step", initial=80) as bar:
        for _ in range(4320):
            bar.update()
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert (out, 50 < len(lines) < 100, bool(lines)) == ("", show, show)
    assert all(re.fullmatch(rf"{re.escape(TITLE)}: [\d,]+ of 4,400 steps[ -~]*", line) for line in lines)
    assert not show or ("81 of" in lines[0] and "4,400 of" in lines[-1])


@pytest.mark.parametrize("width", [30, 100])
def test_a_terminal_gets_whole_numbers_and_messages_and_leaves_standard_output_alone(width, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    message = f"{TITLE} {'long ' * 30}message"
    with progress_bar(True, desc=TITLE, total=1_000_000, unit="step") as bar:
        print(message, file=sys.stderr, flush=True)
        print("result")
        bar.update(123_456)
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", terminal.getvalue())
    assert message in shown
    assert {"[/b]", ":smile:", "123,456", "1,000,000"} <= set(shown.rpartition(message)[2].split())
    assert capsys.readouterr().out == "result\n"
