import time


def wait_for(condition, what="the condition", timeout=30):
    """Returns the first true value of `condition()`. The timeout only bounds a failure."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value
