import logging
from collections import Counter
from itertools import accumulate
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db.models import QuerySet

from workflow_app.execution.listings import FailedAttempt, RunLog
from workflow_app.management.watching import watch

from ...models import ChargeAttempt, Product
from ...orders import Cart
from ...workflows import PAYMENTS, Checkout

CARDS = ["ok", "flaky", "ok", "ok", "declined", *["ok"] * 7]
BAR_WIDTH = 48
MARKS = {"paid": "#", "refunded": "#", "unavailable": "x", "declined": "-"}


class Command(BaseCommand):
    help = "Run a dozen checkouts at once, and show how their charges were limited and retried."

    def handle(self, *args: Any, **options: Any) -> None:
        limit = PAYMENTS.flow_controls[0].parallelism
        Product.objects.filter(name="teapot", stock__lt=len(CARDS)).update(stock=1000)
        logging.getLogger("workflow_app").addHandler(logging.NullHandler())  # failures are printed below

        self.stdout.write(f"Starting {len(CARDS)} checkouts at once: reserve, charge, confirm, ship.")
        self.stdout.write(
            f"Only 'charge' is limited: {limit} at a time, with {PAYMENTS.retries} retries.\n\n"
        )
        run_ids = [Checkout.place(Cart(card=card), "demo") for card in CARDS]
        endings = self._follow(run_ids)

        attempts = ChargeAttempt.objects.filter(order__run_id__in=run_ids).select_related("order")
        self._draw(attempts, run_ids)
        self.stdout.write(
            f"\nPeak of concurrent charges, measured by the provider: {_peak(attempts)} (limit {limit})"
        )
        outcomes = Counter(log.result["status"] if log.result else log.state for log in endings)
        self.stdout.write(
            f"Checkouts: {', '.join(f'{count} {status}' for status, count in outcomes.most_common())}"
        )
        if any(log.state != "succeeded" for log in endings):
            raise CommandError("Not every checkout succeeded.")
        self.stdout.write(
            "\nThe workflow is in project/shop/workflows.py. `make serve` shows runs in the admin."
        )

    def _follow(self, run_ids: list[str]) -> list[RunLog]:
        endings = []
        for run_id, news in watch(run_ids):
            name = f"  checkout {run_ids.index(run_id) + 1:2}"
            if isinstance(news, FailedAttempt):
                self.stdout.write(
                    f"{name}  {news.step} failed, will retry: {news.message}", self.style.WARNING
                )
            elif isinstance(news, RunLog):
                endings.append(news)
                self.stdout.write(f"{name}  {news.state}: {news.result or news.error}")
        return endings

    def _draw(self, attempts: QuerySet[ChargeAttempt], run_ids: list[str]) -> None:
        start = min(attempt.started_at for attempt in attempts)
        span = max(attempt.ended_at for attempt in attempts) - start
        bars = {run_id: [" "] * BAR_WIDTH for run_id in run_ids}
        for attempt in attempts:
            left, right = (
                round((at - start) / span * BAR_WIDTH) for at in (attempt.started_at, attempt.ended_at)
            )
            bars[attempt.order.run_id][left:right] = MARKS[attempt.outcome] * (right - left)
        self.stdout.write(
            f"\nCharges over {span.total_seconds():.1f} s (# paid, x provider down, - declined):"
        )
        for number, bar in enumerate(bars.values(), 1):
            self.stdout.write(f"  checkout {number:2}  |{''.join(bar)}|")


def _peak(attempts: QuerySet[ChargeAttempt]) -> int:
    changes = sorted(change for each in attempts for change in ((each.started_at, 1), (each.ended_at, -1)))
    return max(accumulate(step for _, step in changes))
