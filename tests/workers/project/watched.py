import time

from django.db import transaction

from workflow_app import steps

from .models import Write
from .workflows import Visiting


class Talks(Visiting):
    def steps(self, context):
        context.run("talk", self.talk, atomic=bool(self.payload.get("atomic")))

    def talk(self):
        self.context.emit("before")
        self.visit()
        self.context.emit("after")


class Chorus(Visiting):
    def steps(self, context):
        context.parallel(*(steps.Run(f"voice {n}", self.sing) for n in range(4)))

    def sing(self):
        for number in range(100):
            self.context.emit(number)
            time.sleep(0.004)


class Fills(Visiting):
    """It visits after each commit, and before the batch's result is saved."""

    def steps(self, context):
        return context.batches("fill", Write.objects.filter(step="to do"), self.fill, size=5, atomic=True)

    def fill(self, rows):
        for row in rows:
            Write.objects.create(step="done", run_id=row.run_id)
            row.delete()
        transaction.on_commit(self.visit)
