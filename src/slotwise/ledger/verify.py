"""`python -m slotwise.ledger.verify LEDGER` reads a whole ledger, in a process that may safely crash."""

import sys
from pathlib import Path

from slotwise.core.machine import Machine
from slotwise.errors import StorageError
from slotwise.ledger.directory import DAMAGED_EXIT, FORMAT, TABLE
from slotwise.ledger.entries import Entries
from slotwise.ledger.environment import Environment


def main(path: Path) -> int:
    try:
        environment = Environment.open(path, version=FORMAT, tables=[TABLE])
        with environment.read(buffers=True, table=TABLE) as txn:
            Entries(path).load(txn, Machine(0, "", 0, 0, str, 0))
    except StorageError as error:
        print(error)
        return DAMAGED_EXIT if error.code == "damaged" else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
