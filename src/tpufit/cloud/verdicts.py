"""How an attempt ended, from its resource and its hosts' reports."""

import signal
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tpufit.cloud.records import Report


class Verdict(NamedTuple):
    """A crash may be the job's fault or the machine's, so it is retried, but not for ever."""

    kind: Literal["finished", "failed", "preempted", "crashed"]
    reason: str
    host: int = 0


def judge(
    state: str | None, reports: Sequence[Report | None], *, is_overdue: bool
) -> Verdict | None:
    """None while the attempt may still be running.

    Args:
        state: The resource's, or None if it is gone.
        is_overdue: Whether some host has been silent, or alone in ending, for too long.
    """
    ended = {host: one for host, one in enumerate(reports) if one and one.has_ended}
    if 0 in ended and ended[0].state == "finished":
        return Verdict("finished", "")
    if any(one.state == "signalled" for one in ended.values()):
        return Verdict("preempted", "its host was shut down")
    # When a host dies, the others may exit with 1. So a fault counts only if no host died.
    is_complete = len(ended) == len(reports)
    died = [host for host, one in ended.items() if one.exit_code in (None, -signal.SIGKILL)]
    failed = [host for host, one in ended.items() if one.state == "failed"]
    if failed and is_complete and not died:
        host = max(failed, key=lambda host: ended[host].exit_code or 0)
        return Verdict("failed", f"it exited with {ended[host].exit_code}", host)
    if state == "PREEMPTED":
        return Verdict("preempted", "the service took its TPU")
    is_gone = state in (None, "SUSPENDING", "SUSPENDED", "DELETING", "FAILED")
    if not (is_complete or is_overdue or is_gone):
        return None
    if ended:
        host = (died or list(ended))[0]
        return Verdict("crashed", _describe(ended[host]), host)
    if is_gone:
        return Verdict("crashed", "its TPU was deleted")
    if not any(reports):
        return Verdict("crashed", "its TPU never reported; may its account write to the bucket?")
    return Verdict("crashed", "a host stopped reporting")


def _describe(report: Report) -> str:
    if report.state == "hung":
        return "it made no progress within the stall limit"
    if report.exit_code is None:
        return "its host could not be set up"
    if report.exit_code == -signal.SIGKILL:
        return "it was killed, as happens when the host's memory runs out"
    return f"it exited with {report.exit_code}"
