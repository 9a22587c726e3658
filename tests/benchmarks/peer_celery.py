"""The same tasks on Celery: the solo pool, with a throwaway Redis as the broker and for the results."""

import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import celery
import redis

from ..support.postgres import free_port
from . import measuring

app = celery.Celery("benchmarks")


@app.task(name="nothing")
def nothing(count):
    return measuring.note_task(count)


def work():
    print(flush=True)
    alone = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["--quiet", "worker", "--pool=solo", *alone])


@contextmanager
def _redis():
    """With stock settings, so it does not wait for the disk. Gives the database of the results."""
    port = free_port()
    os.environ["CELERY_BROKER_URL"] = f"redis://127.0.0.1:{port}/0"
    os.environ["CELERY_RESULT_BACKEND"] = f"redis://127.0.0.1:{port}/1"
    results = redis.Redis("127.0.0.1", port, db=1)

    def is_up():
        assert server.poll() is None, "Redis did not start"
        with suppress(redis.ConnectionError):
            return results.ping()

    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            measuring.wait_until(is_up, pause=0.01)
            yield results
        finally:
            server.kill()


def tasks(count):
    with _redis() as results:
        # Only the ids are kept, since a result object would subscribe to its task's end.
        ids, enqueued = measuring.enqueue_tasks(lambda: nothing.delay(count).id, count)
        with measuring.peer_worker(__spec__.name) as worker:
            drained = measuring.drain_tasks(worker, lambda: results.dbsize() == count, count)
        assert [app.backend.get_result(each) for each in ids] == [count] * count
    return enqueued | drained


if __name__ == "__main__":
    measuring.serve(tasks, work)
