import io
import re

import pytest
from django.core.management import call_command

from project.shop.models import Order, Product


@pytest.mark.django_db(transaction=True)
def test_the_demo_takes_a_dozen_checkouts_to_their_end(settings):
    settings.SHOP_PAYMENT_SECONDS = 0.01
    Product.objects.update_or_create(name="teapot", defaults={"price": 24, "stock": 0})
    out = io.StringIO()

    call_command("demo", stdout=out, no_color=True)

    assert "Checkouts: 11 shipped, 1 declined" in out.getvalue()
    assert re.search(r"measured by the provider: [123] \(limit 3\)", out.getvalue())
    assert Order.objects.filter(status="shipped").count() == 11
    assert Product.objects.get(name="teapot").stock == 1000 - 11
