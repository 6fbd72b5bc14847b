"""The one table of ops. `test_table.py` derives every generic test from it."""

from tests.ops.table import creation, elementwise, fused, indexing, layers, reductions, views

FAMILIES = creation, elementwise, fused, indexing, layers, reductions, views
TABLE = [entry for family in FAMILIES for entry in family.ENTRIES]
