import zlib
from collections.abc import Callable

from django.db import IntegrityError, models, transaction

from ..conf import conf
from ..host import clock
from ..host.database import connection, ensure_connection, writing
from ..host.stopping import current_stop
from .base import AppModel


def lease_number(lease: str) -> int:
    return zlib.crc32(lease.encode()) >> 1


class Receipt(AppModel):
    """Proof that an ``atomic=True`` step has committed, with its result. Unlike a record, it is no cache.

    Receipts also note the ticks that QStash has delivered.
    """

    key = models.CharField(primary_key=True, max_length=64)
    run_id = models.CharField(max_length=255, db_index=True)
    out = models.TextField()
    created_at = models.FloatField()

    class Meta(AppModel.Meta):
        default_permissions = ()

    def __str__(self) -> str:
        return self.key

    @classmethod
    def once(cls, key: str, run_id: str, function: Callable[[], str]) -> str:
        """Commit the function's writes together with its text, unless an attempt has done so before."""
        receipt = cls.objects.filter(key=key)
        ensure_connection()
        # An attempt that has timed out must not keep the next one waiting for its receipt.
        stop = current_stop.get()
        with writing(
            idle_limit=max(conf.DELIVERY_TIMEOUT, (stop and stop.timeout) or 0), keeps_isolation=True
        ):
            cls._mark_transaction(stop.lease if stop else "")
            # Written first, so that a concurrent attempt waits here for this one's outcome.
            if cls._insert(key, run_id):
                out = function()
                # An UPDATE would read the index, and at SERIALIZABLE conflict with other steps' receipts.
                Receipt.objects.upsert([Receipt(key=key, out=out, created_at=0)], ["out"])
                return out
        # At REPEATABLE READ, the transaction could not see a receipt that it had waited for.
        return receipt.get().out

    @classmethod
    def _insert(cls, key: str, run_id: str) -> bool:
        try:
            with transaction.atomic(conf.DATABASE):
                cls.objects.create(key=key, run_id=run_id, created_at=clock.now())
        except IntegrityError:
            return False
        return True

    @classmethod
    def _mark_transaction(cls, lease: str) -> None:
        """Show its lease in ``pg_locks``, so that another worker can end it once that is lost."""
        if lease and connection().vendor == "postgresql":
            with connection().cursor() as cursor:
                mark = f"'{cls._meta.db_table}'::regclass::int, {lease_number(lease):d}"
                cursor.execute(f"SELECT pg_advisory_xact_lock_shared({mark})")
