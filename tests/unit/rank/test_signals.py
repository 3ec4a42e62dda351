import itertools
import sys

from ddpkit.rank.signals import is_from_signal


def test_asking_about_one_error_never_swallows_a_handlers():
    """A handler may run as any function is entered, and `signal.getsignal` drops a ValueError."""
    for entry in itertools.count():
        entries, raised = itertools.count(), []

        def handler(frame, event, _, entry=entry, entries=entries, raised=raised):
            if event == "call" and next(entries) == entry:
                raised.append(ValueError("preempted"))
                raise raised[0]

        caught = []
        try:
            sys.setprofile(handler)
            is_from_signal(RuntimeError())
        except ValueError as error:
            caught.append(error)
        finally:
            sys.setprofile(None)
        assert caught == raised
        if not raised:
            break
    assert entry > 1
