"""Work that waits until a process makes its first pattern, so that an import changes nothing."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

_lock = threading.RLock()
_waiting: Callable[[], None] | None = None
_is_running = False

if hasattr(os, "register_at_fork"):  # A child must not inherit work that is half done.
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


def on_first_pattern(callback: Callable[[], None]) -> None:
    """Have `callback` run once, before any thread gets a pattern."""
    global _waiting
    _waiting = callback


def note_pattern() -> None:
    global _waiting, _is_running
    if _waiting is None:
        return
    with _lock:
        if _waiting is not None and not _is_running:  # It may itself make a pattern.
            try:
                _is_running = True
                _waiting()
                _waiting = None  # Only now, so that other threads wait and an interrupt retries.
            finally:
                _is_running = False
