"""The progress bar, and the speed that is logged."""

import numpy as np
import pytest

from jsparse.runs.history import Speed
from jsparse.runs.progress import Progress
from jsparse.training.loop import StepRecord


@pytest.mark.parametrize("terminal", [True, False])
def test_it_is_a_bar_on_a_terminal_and_plain_lines_elsewhere_and_text_stays_text(monkeypatch, capsys, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with Progress("train", 0, 2) as progress:
        for step in (1, 2):
            progress.update(StepRecord(step, 1.5, 64, 1.0, 0.1, False, np.zeros(0, bool), 1.0))
        progress.log("[red]:smile: \x1b[5m")
    shown = capsys.readouterr().out
    assert "step 2/2  loss 1.5000" in shown and "tokens/s  0:00:00 left" in shown
    assert "[red]:smile: \\x1b[5m" in shown
    assert ("━" in shown, "\x1b" in shown) == (terminal, terminal)


def test_steps_that_are_reported_together_get_the_speed_of_a_whole_call():
    now, readings = 0, []
    speed = Speed(lambda: now)
    speed.expect([range(1), range(1, 4), range(4, 6)])
    for step, seconds in enumerate([2, 3, 0, 0, 1, 0], 1):
        now += seconds
        speed.add(StepRecord(step, 1.5, 64, 1.0, 0.1, False, np.zeros(0, bool), 1.0))
        readings.append(speed.reading())
    assert readings == [32, 32, 32, 64, 64, 128]
