"""A receiver's exception is logged and never changes a run. See docs/reference.md for the arguments."""

from django.dispatch import Signal

run_started = Signal()
run_ended = Signal()
step_ended = Signal()
run_warning = Signal()
# In each worker process, before its first step and after its last. An exception keeps it from starting.
worker_started = Signal()
worker_stopped = Signal()
