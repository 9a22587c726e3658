from ..models import Order, Product
from ..workflows import Checkout


def test_an_order_is_shipped_only_after_the_pickup(workflows):
    Product.objects.create(name="kettle", price=40, stock=1)

    [shipping] = workflows.start(Checkout, {"product": "kettle"}).children

    assert shipping.state == "sleeping"
    assert shipping.step("book carrier").settings.flow_control.rate == 10
    assert Order.objects.get().status == "paid"

    shipping.finish()

    assert Order.objects.get().status == "shipped"
