"""What an operator sets on a key. It holds from the next claim on, and until it is set back."""

from typing import Any

from ...exceptions import BrokerError
from ...models import EngineKey
from ...protocol.commands import PinLimits, SetPaused
from ..store.transaction import Transaction
from . import limits


def pause(transaction: Transaction, command: SetPaused) -> None:
    _change(transaction, command.key, is_paused=command.is_paused)


def pin(transaction: Transaction, command: PinLimits) -> None:
    given = command.given or dict.fromkeys(("parallelism", "rate", "period"))
    _change(transaction, command.key, **{f"pinned_{name}": limit for name, limit in given.items()})


def _change(transaction: Transaction, key: str, **fields: Any) -> None:
    gates = limits.open_gates(transaction, [key])
    if key not in gates:
        raise BrokerError(f"The key {key} was being pruned. Try again.", 409)
    vars(gates[key].key).update(fields)
    EngineKey.objects.filter(key=key).update(**fields)
    limits.close_gates(transaction, gates)
    transaction.has_work = True
