from project.shop.models import Product

from .test_pages import examples


def test_a_purchase_that_cannot_be_paid_is_undone(site):
    kettle = Product.objects.create(name="kettle", price=1, stock=1)

    log = site.run(site.serve(examples("sagas")["Purchase"]), {"product": "kettle", "card": "broken"})

    kettle.refresh_from_db()
    assert (log.state, kettle.stock) == ("failed", 1)


def test_a_quote_falls_back(site):
    assert site.run(site.serve(examples("sagas")["Quote"])).result == 24


def test_a_report_adds_up_in_time(site):
    assert site.run(site.serve(examples("step-settings")["Report"])).result == 499500


def test_stock_is_looked_up_asynchronously(site):
    Product.objects.create(name="kettle", price=1, stock=7)

    assert site.run(site.serve(examples("workflows")["Stock"]), "kettle").result == 7
