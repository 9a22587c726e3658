"""The embedded broker, on the project's own database.

Locks are taken in one order: runs, then messages, then flow-control keys, then records. A dispatcher
never waits for a run: it puts that outcome off, so a caller's long transaction cannot hold it up.
"""
