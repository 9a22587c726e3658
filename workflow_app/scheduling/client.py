"""The client's methods for schedules and pauses.

What needs the models is imported on use, so that a models module can use a client.
"""

from ..brokers import controls, get_broker
from ..host.targets import Target
from ..protocol.names import Key, as_text
from ..protocol.schedules import Schedule, ScheduleStatus
from .definitions import Definition


class Scheduling:
    def schedule(self, name: Key, target: Target, schedule: Schedule) -> None:
        """Start runs of ``target`` on a schedule. It replaces a schedule of that name."""
        from . import managing

        managing.save(Definition.of(as_text(name), target, schedule))

    def unschedule(self, name: Key) -> bool:
        """Remove a schedule, and return whether there was one. Its live runs go on."""
        from . import managing

        return managing.remove(as_text(name))

    def schedules(self) -> list[ScheduleStatus]:
        """Those in the code and those made at run time, by name."""
        from . import listing

        return listing.statuses()

    def pause(
        self,
        *,
        key: Key | None = None,
        queue: str | None = None,
        workflow: Target | None = None,
        schedule: Key | None = None,
    ) -> None:
        """Let nothing start under a key, in a queue, of a workflow or by a schedule. Running steps finish."""
        _pause(key, queue, workflow, schedule, is_paused=True)

    def unpause(
        self,
        *,
        key: Key | None = None,
        queue: str | None = None,
        workflow: Target | None = None,
        schedule: Key | None = None,
    ) -> None:
        _pause(key, queue, workflow, schedule, is_paused=False)


def _pause(
    key: Key | None, queue: str | None, workflow: Target | None, schedule: Key | None, *, is_paused: bool
) -> None:
    from . import managing

    if [key, queue, workflow, schedule].count(None) != 3:
        raise ValueError("Give one of key, queue, workflow and schedule.")
    if schedule is None:
        get_broker().pause(controls.pause(as_text(key), queue, workflow, is_paused=is_paused))
    else:
        managing.pause(as_text(schedule), is_paused=is_paused)
