"""What the rest of the world does to runs, all through the public interface."""

from django import test

from workflow_app import Client
from workflow_app.engine.worker.delivery import build_request
from workflow_app.host import clock
from workflow_app.protocol import values
from workflow_app.protocol.history import write_entries
from workflow_app.protocol.signatures import sign
from workflow_app.protocol.wire import request_headers

from .journal import Sent, require
from .scenarios import EVENTS, KEYS, Wait, Webhook, label_of
from .workflow import options

_PAUSES = [("workflow", "actor"), ("queue", "default"), ("queue", "gpu"), *(("key", key) for key in KEYS)]


class Outside:
    def __init__(self, journal, monitor, random):
        self._journal, self._monitor, self._random = journal, monitor, random
        self._client, self._http = Client(), test.Client()
        self._waits = [
            (label, place, node)
            for label, program in journal.programs.items()
            for stage in program.places(label)
            for place, node in stage.items()
            if isinstance(node, Wait | Webhook)
        ]

    def trigger(self, label):
        program = self._journal.programs[label]
        self._client.trigger(
            "actor", label, run_id=label, fairness_key=program.fairness_key, **options(program.settings)
        )

    def pause(self):
        kind, name = self._random.choice(_PAUSES)
        self._client.pause(**{kind: name})
        self._monitor.turns.paused.add((kind, name))

    def unpause(self):
        """End one pause, and return whether there was any."""
        if paused := sorted(self._monitor.turns.paused):
            kind, name = self._random.choice(paused)
            self._client.unpause(**{kind: name})
            self._monitor.turns.paused.remove((kind, name))
        return bool(paused)

    def cancel(self):
        run_id = self._random.choice(list(self._journal.labels))
        label, failed = self._journal.labels[run_id], {run.run_id for run in self._client.failed()}
        overtaken = self._monitor.awaits_on_failure(failed)
        if not self._client.cancel(run_id):
            return
        self._journal.canceled.add(label)
        # A run that has failed in a saga goes on under a new id, to execute its undos.
        for ended in failed - {run.run_id for run in self._client.failed()}:
            self._gone_on(ended, self._client.status(ended).run_id, label, overtaken)

    def resume(self):
        """Resume one failed run, and return whether there was any."""
        failed = sorted(self._client.failed(), key=lambda run: label_of(run.payload))
        if failed:
            run = self._random.choice(failed)
            overtaken = self._monitor.awaits_on_failure([run.run_id])
            self._gone_on(run.run_id, self._client.resume(run.run_id), label_of(run.payload), overtaken)
        return bool(failed)

    def _gone_on(self, ended, run_id, label, overtaken):
        self._journal.labels.update({ended: label, run_id: label})
        self._journal.resumes[label] += 1
        self._journal.overtaken |= overtaken & {ended}
        self._monitor.resumed(run_id)

    def send_event(self):
        """Send an event that some step waits for: early, in time or late, as chance has it."""
        if not self._waits:
            return
        journal, data = self._journal, f"event {len(self._journal.sent)}"
        label, place, node = self._random.choice(self._waits)
        run_ids = [run_id for run_id, known in journal.labels.items() if known == label]
        if isinstance(node, Webhook):
            if webhook := journal.webhooks.get(place):
                self._http.post(webhook.url, data, content_type="text/plain")
                journal.sent[data] = Sent(place, label, clock.now())
        elif run_ids and self._random.random() < 0.7:
            self._notify(node.event, data, self._random.choice(run_ids))
        else:
            self._notify(node.event, data, None)

    def waiting_until(self, deadline):
        """The event and the run id of each wait that times out then."""
        waiters = [(event, waiter) for event in EVENTS for waiter in self._client.waiters(event)]
        return [(event, each.run_id) for event, each in waiters if each.deadline.timestamp() == deadline]

    def wake(self, event, run_id):
        self._notify(event, f"event {len(self._journal.sent)}", self._random.choice([run_id, None]))

    def _notify(self, event, data, run_id):
        journal, now = self._journal, clock.now()
        waiting = {each.run_id for each in self._client.waiters(event) if each.deadline.timestamp() > now}
        woken = self._client.notify(event, data, run_id=run_id)
        journal.sent[data] = Sent(event, journal.labels.get(run_id), now)
        for waiter in woken:
            require(waiter.deadline.timestamp() > now, f"{data} woke a wait whose deadline had come")
            journal.woken[journal.labels[waiter.run_id], data] += 1
        require(run_id or waiting <= {each.run_id for each in woken}, f"{data} passed a waiter by")

    def forge(self, claim):
        """Send a real delivery to the view, with no signature or that of another key."""
        request, passes = build_request(claim), self._journal.passes
        body = values.dumps(write_entries(claim.history.entries())).encode()
        signature = self._random.choice(["", sign("a key that this project never had", request.url, body)])
        headers = {**request_headers(request), "upstash-signature": signature}
        response = self._http.post(claim.run.path, body, content_type="application/json", headers=headers)
        require((response.status_code, self._journal.passes) == (401, passes), "An unsigned request got in")
