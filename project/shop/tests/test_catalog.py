from project.shop.jobs import product_changed
from project.shop.models import Product


def test_a_burst_of_edits_is_indexed_once_with_the_last_price(workflows):
    for price in (20, 21, 22):
        kettle, _ = Product.objects.update_or_create(name="kettle", defaults={"price": price, "stock": 1})
        product_changed(kettle)
        workflows.advance("10s")

    [run] = workflows.runs
    assert run.finish().result == "kettle: 22.00"
