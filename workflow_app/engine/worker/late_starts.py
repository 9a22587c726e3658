"""A rate counts a step at its claim. If its function is called much later, that start is moved.

Otherwise a slow replay, a wait for a connection or a busy host would crowd two periods' starts into one.
"""

from collections.abc import Collection, Iterable

from ...host import clock
from ..queue import limits
from ..queue.claims import Claim
from ..store.transaction import begin


class LateStarts:
    def __init__(self) -> None:
        # The claims under a rate that may yet need it, each with the time from which its start counts
        self._watched: dict[Claim, float] = {}

    def watch(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            if claim.margin:
                self._watched[claim] = claim.claimed_at

    def recount(self, in_flight: Collection[Claim]) -> None:
        """A step that has not begun keeps its start from leaving the period, until it does."""
        now, late = clock.now(), {}
        for claim, counted_at in list(self._watched.items()):
            # Half of the margin is left for the way from the call to the function's first line.
            if (began_at := claim.began_at) and began_at > counted_at + claim.margin / 2:
                late[claim] = began_at
            elif began_at or claim not in in_flight:
                del self._watched[claim]
            elif now > counted_at + limits.MAX_LAG:
                late[claim] = now
        if not late:
            return
        with begin(waits=False) as transaction:
            keys = {key for claim in late for key in claim.message.settings.flow_keys}
            gates = limits.open_gates(transaction, keys)
            for claim in sorted(late, key=late.__getitem__):
                for key in gates.keys() & claim.message.settings.flow_keys:
                    gates[key].move_start(self._watched[claim], late[claim])
            limits.close_gates(transaction, gates)
        self._watched |= late
