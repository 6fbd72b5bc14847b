"""The one table of ops. `test_table.py` derives every generic test from it."""

import importlib
import pkgutil

FAMILIES = [
    importlib.import_module(module.name)
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
]
TABLE = [entry for family in FAMILIES for entry in getattr(family, "ENTRIES", ())]
