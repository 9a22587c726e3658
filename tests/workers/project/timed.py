"""Workflows whose step has a timeout, or asks whether it should stop."""

import asyncio
import time

from django.db import connection

from workflow_app import StepFailed

from .models import Write
from .workflows import Visiting


class TimesOut(Visiting):
    def steps(self, context):
        options = {name: self.payload.get(name) for name in ("timeout", "atomic", "retries")}
        try:
            return context.run("step", self.work, self.settings(), catch_exhausted=True, **options)
        except StepFailed as failed:
            return failed.type

    def work(self):
        if self.payload.get("atomic"):
            Write.objects.create(step=f"attempt {self.context.retried}")
        if self.payload.get("sleeps_in_query"):
            connection.cursor().execute("SELECT pg_sleep(60)")
        self.visit()
        return self.context.retried


class Stops(Visiting):
    def steps(self, context):
        with context.saga() as saga:
            saga.undo("undo", lambda: Write.objects.create(step="undone").pk)
            context.run("step", self.hang if self.payload.get("is_async") else self.poll, timeout="1h")

    def poll(self):
        self.visit()
        while not self.context.should_stop:
            time.sleep(0.01)
        Write.objects.create(step="stopped")

    async def hang(self):
        self.visit()
        try:
            await asyncio.Event().wait()
        finally:
            await Write.objects.acreate(step="stopped")


class Obeys(Visiting):
    def steps(self, context):
        context.run("step", self.poll, timeout=0.1, retries=0)

    def poll(self):
        while not self.context.should_stop:
            time.sleep(0.2)


class Charges(Visiting):
    def steps(self, context):
        with context.saga() as saga:
            saga.undo("refund", lambda: Write.objects.create(step="refund").pk)
            context.run("charge", self.charge, timeout=0.2, retries=0)

    def charge(self):
        self.visit()
        Write.objects.create(step="charge")
