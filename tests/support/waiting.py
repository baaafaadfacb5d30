import time


def wait_for(condition, what, timeout=120, interval=0.25):
    """Return the first true value of `condition()`, or fail the test, naming `what` was waited for."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout:g} s for {what}; the last value was {value!r}.")
        time.sleep(interval)
    return value
