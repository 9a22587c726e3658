"""A debounced job: however often a product is edited, its search entry is rebuilt once things are quiet."""

from workflow_app import Debounce, FlowControl, RunId, job

from .models import Product

SEARCH_SERVICE = FlowControl("search", rate=20)


@job(name="reindex", flow_control=SEARCH_SERVICE)
def reindex(name: str = "teapot") -> str:
    return f"{name}: {Product.objects.get(name=name).price}"


def product_changed(product: Product) -> RunId:
    key = f"product-{product.pk}"
    # Two at once for one product could leave the older entry in place.
    limits = [FlowControl(key, parallelism=1), SEARCH_SERVICE]
    debounce = Debounce(key, "30s", max_wait="5m")
    return reindex.using(debounce=debounce, flow_control=limits, run_timeout="10m", label="catalog").enqueue(
        product.name
    )
