import time


def wait_for(condition, what, timeout=240, interval=0.25):
    """Return the first true value of `condition()`, or fail the test, naming `what` was waited for."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        if waited > timeout:
            raise AssertionError(f"Waited {timeout:g} s for {what}; the last value was {value!r}.")
        # Asking costs the servers time that the awaited work needs, so a long wait asks less often.
        time.sleep(max(interval, min(1, waited / 15)))
    return value
