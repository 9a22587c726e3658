from uuid import UUID, uuid4

import pytest
from cryptography.fernet import Fernet
from django.db import connection, models
from django.test.utils import isolate_apps

from workflow_app.models import RunStep


@pytest.fixture
def ticket(transactional_db):
    with isolate_apps("project.shop"):

        class Ticket(models.Model):  # noqa: DJ008
            id = models.UUIDField(primary_key=True, default=uuid4)

            class Meta:
                app_label = "shop"

    with connection.schema_editor() as editor:
        editor.create_model(Ticket)
    yield Ticket
    with connection.schema_editor() as editor:
        editor.delete_model(Ticket)


def test_a_key_may_be_a_uuid_and_is_stored_encrypted(ticket, site):
    site.configure(ENCRYPTION_KEYS=[Fernet.generate_key().decode()])
    keys, seen = [UUID(int=number * 2**124 + 10) for number in range(16)], []
    ticket.objects.bulk_create(ticket(key) for key in reversed(keys))

    def flow(context):
        return context.batches(
            "fill", ticket.objects.values_list("pk", flat=True), seen.extend, size=3, atomic=True
        )

    assert (site.run(site.serve(flow)).result, seen) == (16, keys)
    assert not RunStep.objects.filter(output_json__contains=str(keys[2])).exists()
