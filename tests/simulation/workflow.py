"""The one real workflow, which acts out whichever program its payload names."""

import json
from functools import partial

from django.contrib.auth.models import Group

from workflow_app import NonRetryableError, StepFailed, StepSettings, WorkflowView, steps
from workflow_app.host import clock
from workflow_app.host.stopping import current_stop

from . import control_flow, sagas
from . import scenarios as s

CARRIER = "https://carrier.test/labels"
DEFAULTS = StepSettings(retries=3)


class Flaky(Exception):
    pass


class Hangs(BaseException):
    """Stands for a step that is still running when its worker gives it up."""


class CardDeclined(Exception):
    pass


def options(settings):
    return {name: value for name, value in vars(settings).items() if value is not None}


class Actor(WorkflowView):
    journal = None

    def workflow(self, context):
        self.context, self.label, self.results = context, s.label_of(context.request_payload), {}
        if self.label != context.request_payload:
            self.results = context.request_payload["results"]
        self.program = self.journal.programs[self.label]
        self.journal.passes += 1
        self.journal.labels[context.workflow_run_id] = self.label
        for form, stage in zip(self.program.stages, self.program.places(self.label), strict=True):
            if not stage.keys() <= self.results.keys():
                self.results.update(zip(stage, self._act(stage, form), strict=True))
        if self.program.cancels:
            context.cancel()
        return self.results

    def on_failure(self, context, failure):
        self.journal.failure_callbacks[context.workflow_run_id] += 1

    def _act(self, stage, form):
        context = self.context
        match list(stage.items()):
            case [(place, s.Continue())]:
                context.continue_as_new({"label": self.label, "results": {**self.results, place: None}})
            case _ if isinstance(form, s.Map):
                settings = options(form[0].program.settings)
                return map(
                    _plain,
                    context.map("map", "actor", stage.keys(), parallelism=form.parallelism, **settings),
                )
            case [(place, s.Saga() as node)]:
                return [sagas.act(context, place, node, self._work)]
            case [(place, s.Patch())]:
                return [context.patched(place)]
            case [(place, s.Declined(atomic))]:
                try:
                    context.run(
                        "run", partial(self._decline, place, atomic), atomic=atomic, catch=CardDeclined
                    )
                except StepFailed as failure:
                    return [json.loads(failure.message)]
            case [(place, s.Run() as node)]:
                function = partial(self._work, place, node)
                return [context.run("run", function, node.settings, atomic=node.atomic)]
        places = [place for place, node in stage.items() if isinstance(node, s.Webhook)]
        webhooks = context.parallel(*(steps.CreateWebhook("create") for _ in places))
        for place, webhook in zip(places, webhooks, strict=True):
            known = self.journal.webhooks.setdefault(place, webhook)
            self.journal.expect(known == webhook, f"{place} was given two webhooks")
        act = partial(control_flow.race, context) if isinstance(form, s.Race) else context.parallel
        return map(_plain, act(*(self._step(place, node) for place, node in stage.items())))

    def _step(self, place, node):
        """Steps of a kind share their name, so that nothing can lean on names being unique."""
        match node:
            case s.Run(settings, atomic):
                return steps.Run("run", partial(self._work, place, node), settings, atomic=atomic)
            case s.Sleep(seconds):
                return steps.Sleep("sleep", seconds)
            case s.SleepUntil(moment):
                return steps.SleepUntil("sleep", moment)
            case s.Call(settings, failures):
                return steps.Call(
                    "call", url=CARRIER, method="POST", body=[place, failures], **options(settings)
                )
            case s.Wait(event, timeout):
                return steps.WaitForEvent("wait", event, timeout=timeout)
            case s.Webhook(timeout):
                return steps.WaitForWebhook("wait", self.journal.webhooks[place], timeout=timeout)
            case s.Notify(event):
                return steps.Notify("notify", event, place)
            case s.Invoke(program):
                return steps.Invoke("invoke", "actor", place, **options(program.settings))

    def _work(self, place, node):
        wanted = node.settings.over(self.program.settings).over(DEFAULTS)
        value = self._execute(place, node.atomic, wanted)
        if value["execution"] > node.failures:
            return value
        if node.overrun == "hangs":
            raise Hangs
        if node.overrun == "returns":
            current_stop.get().start(1e-9)  # the clock cannot move during a step, so its deadline does
            return value
        if node.fatal:
            raise NonRetryableError("fatal")
        raise Flaky(f"{self.context.retries - self.context.retried} retries left")

    def _decline(self, place, atomic):
        raise CardDeclined(json.dumps(self._execute(place, atomic, self.program.settings.over(DEFAULTS))))

    def _execute(self, place, atomic, wanted):
        """No two executions return the same, so it shows which of them a run went on with."""
        context, journal = self.context, self.journal
        applied = StepSettings(
            context.flow_control, context.retries - context._request.lost, context.retry_delay
        )
        wanted = StepSettings(wanted.flow_controls[:1], wanted.retries, wanted.retry_delay)
        journal.expect(applied == wanted, f"{place} wants {wanted}, but executed under {applied}")
        journal.expect(context.retried <= context.retries, f"{place} was retried too often")
        key = context.idempotency_key
        journal.expect(journal.idempotency_keys.setdefault(place, key) == key, f"{place} changed its key")
        for earlier, result in self.results.items():
            first = journal.inputs.setdefault(earlier, result)
            journal.expect(first == result, f"{earlier} gave one step {first} and another {result}")
        value = {"place": place, "execution": len(journal.executions[place]) + 1, "at": clock.now()}
        journal.executions[place].append(value)
        journal.executed.setdefault(place)
        if atomic:
            Group.objects.create(name=f"{place}#{value['execution']}")
        return value


def _plain(result):
    match result:
        case steps.CallResult(status, _, body):
            return {"status": status, "body": body}
        case steps.EventResult(data, timeout):
            return {"data": data, "timeout": timeout}
        case steps.WebhookResult(timeout, request):
            return {"data": request and request.body.decode(), "timeout": timeout}
        case steps.InvokeResult():
            return vars(result)
        case list():
            return [waiter.run_id for waiter in result]
    return result


def carrier(journal, request):
    """The third party, which is down for a call's first ``failures`` requests."""
    place, failures = json.loads(request.body)
    answers = journal.executions[place]
    body = {"request": len(answers) + 1, "retried": int(request.headers["upstash-retried"])}
    answers.append({"status": 200 if len(answers) >= failures else 503, "body": body})
    return answers[-1]["status"], {}, json.dumps(body)
