from typing import Any

from django.db import migrations


def add_products(apps: Any, schema_editor: Any) -> None:
    products = apps.get_model("shop", "Product").objects.using(schema_editor.connection.alias)
    products.create(name="teapot", price=24, stock=1000)
    products.create(name="samovar", price=1450, stock=50)


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [migrations.RunPython(add_products, migrations.RunPython.noop)]
