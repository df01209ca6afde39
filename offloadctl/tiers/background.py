"""Python threads that work in the background, and have ended before the interpreter shuts down.

Note [No thread outlives the interpreter]
    Python ends a daemon thread by unwinding its stack when it next asks for the GIL. Inside torch that
    aborts the process, and any thread can be inside torch, since the garbage collector frees tensors on
    whichever thread it runs. A thread that is no daemon would instead be waited for before anything could
    ask it to end. So these are daemons that an exit handler stops and joins. Later handlers and destructors
    may still use offloaded tensors, and do the work on their own thread.
"""

import atexit
import threading
from collections.abc import Callable

_have_ended = False


class BackgroundThread(threading.Thread):
    """Start one only if not `is_exiting()`. `ask_to_end` may be called more than once."""

    def __init__(self, name: str, body: Callable[[], None], ask_to_end: Callable[[], None]) -> None:
        super().__init__(target=body, name=name, daemon=True)
        self.ask_to_end = ask_to_end

    def wait_for_end(self, most_seconds: float | None = None) -> None:
        """Unless it never started, or is itself the caller, as in a destructor that it happens to run."""
        if self.is_alive() and self is not threading.current_thread():
            self.join(most_seconds)


def is_exiting() -> bool:
    # The second case is an exit handler that imports this module, too late to register ours.
    main = threading.main_thread()
    return _have_ended or (threading.current_thread() is main and not main.is_alive())


@atexit.register
def _end_all() -> None:
    global _have_ended
    _have_ended = True
    # A forked child lists none of its parent's threads.
    threads = [thread for thread in threading.enumerate() if isinstance(thread, BackgroundThread)]
    for thread in threads:
        thread.ask_to_end()
    for thread in threads:
        thread.wait_for_end()
