"""Shows a run's progress in a terminal or a notebook."""

import sys
import time
from typing import TextIO

from flatgrad import _native

_SECONDS_BETWEEN_LINES = 0.5


def _is_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def can_be_seen() -> bool:
    return _is_notebook() or (sys.stderr is not None and sys.stderr.isatty())


class ProgressBar:
    """Draws over one line. An epoch's line stays, unless epochs come too fast to be read."""

    def __init__(self) -> None:
        # A notebook shows stderr as it does errors.
        self._stream: TextIO = sys.stdout if _is_notebook() else sys.stderr
        self._width = 0
        self._unkept = ""
        self._last_kept = -_SECONDS_BETWEEN_LINES

    def _draw(self, text: str, end: str) -> None:
        self._stream.write(f"\r{text:{self._width}}{end}")
        self._stream.flush()
        self._width = 0 if end == "\n" else len(text)

    def show(self, now: _native.Progress) -> None:
        if not now.epoch_done:
            self._draw(now.text(), "")
        elif time.monotonic() - self._last_kept < _SECONDS_BETWEEN_LINES:
            self._unkept = now.text()
        else:
            self._draw(now.text(), "\n")
            self._unkept, self._last_kept = "", time.monotonic()

    def close(self) -> None:
        if self._unkept or self._width:
            self._draw(self._unkept, "\n" if self._unkept else "\r")
