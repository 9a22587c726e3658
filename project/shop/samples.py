"""Runs in every state, for looking around the admin."""

from django.db.models import F

from workflow_app import Client, Schedule

from .jobs import product_changed
from .models import Product
from .orders import Cart
from .reports import NightlyReport
from .restocking import Restock
from .tasks import stock_value
from .workflows import Checkout

LABEL = "sample"
SCHEDULE = "sample-report"
CARDS = ["ok", "declined", "ok", "ok", "flaky", "ok", "broken"]


def start() -> None:
    stop()
    Product.objects.filter(stock__lt=len(CARDS)).update(stock=F("stock") + 100)
    client = Client()
    for card in CARDS:
        Checkout.place(Cart(card=card), LABEL, f"card-{card}")
    for card in ("ok", "flaky"):
        Checkout.place(Cart("samovar", card=card), LABEL, "large-order")
    Checkout.place(Cart(quantity=1_000_000), LABEL)
    Checkout.place(Cart(), LABEL, delay="1d")
    client.cancel(Checkout.place(Cart(), LABEL, delay="1d"))
    client.trigger_many(Restock, [{"ordered": True}, {}, {}, {}], label=LABEL)
    stock_value.enqueue("teapot")
    for product in [*Product.objects.all()] * 3:  # three edits of each make one run
        product_changed(product)
    # So that there is a scheduled run to look at before the night
    client.schedule(SCHEDULE, NightlyReport, Schedule(every="1m", label=LABEL))


def stop() -> None:
    """Cancel those that are live, so that their backlog holds up no later worker."""
    client = Client()
    client.unschedule(SCHEDULE)
    client.cancel(*[log.run_id for log in client.logs(label=LABEL, state="running")])
