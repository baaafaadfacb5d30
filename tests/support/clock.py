"""Clocks that stand in for the `time` module, on which an hour's wait takes a moment."""

import threading
import time

import pytest

_LONGEST_TEST = 6 * 3600


class Clock:
    """Time passes when anyone sleeps. `now` is the seconds since the test began."""

    def __init__(self):
        self.now, self._plans, self._lock = 0.0, [], threading.RLock()

    def time(self):
        return 1_800_000_000 + self.now

    def monotonic(self):
        return 1000 + self.now

    def after(self, seconds, action):
        """Call `action` in whichever sleep passes that moment. What it raises interrupts the sleeper."""
        with self._lock:
            self._plans = sorted([*self._plans, (self.now + seconds, action)], key=lambda plan: plan[0])

    def sleep(self, seconds):
        until = self.now + max(0, seconds)
        if until > _LONGEST_TEST:
            pytest.fail("The code under test waits for ever.")
        while action := self._next_before(until):
            action()

    def _next_before(self, until):
        with self._lock:
            moment, action = self._plans.pop(0) if self._plans and self._plans[0][0] <= until else (until, None)
            self.now = max(self.now, moment)
            return action


class ThreadedClock(Clock):
    """For code with background threads. Only the test's own sleep moves time, and it wakes the others one by one."""

    def __init__(self):
        super().__init__()
        self._owner, self._strangers = threading.current_thread(), set(threading.enumerate())
        self._asleep, self._halted = {}, False

    def sleep(self, seconds):
        thread = threading.current_thread()
        if thread is self._owner:
            self._settle()
            return super().sleep(seconds)
        alarm = threading.Event()
        self.after(seconds, lambda: self._wake(thread))
        self._asleep[thread] = alarm
        if not self._halted:
            alarm.wait()
        if self._halted:
            raise SystemExit
        return None

    def halt(self):
        """End the background threads, as the end of their process would."""
        self._halted = True
        for alarm in list(self._asleep.values()):
            alarm.set()

    def threads(self):
        return set(threading.enumerate()) - self._strangers

    def _wake(self, thread):
        self._asleep.pop(thread).set()
        self._settle()

    def _settle(self):
        started = time.monotonic()
        while busy := [thread for thread in self.threads() if self._halted or thread not in self._asleep]:
            if time.monotonic() - started > 30:
                pytest.fail(f"{busy} neither sleep on this clock nor end.")
            time.sleep(0)
