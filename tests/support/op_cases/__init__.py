"""The op table: for each op, a use of it, a NumPy reference, and inputs. A new op adds a row.

Each family of ops has a file here, with a list named CASES.
"""

import importlib
import pkgutil

CASES = [
    case
    for family in pkgutil.iter_modules(__path__)
    for case in getattr(importlib.import_module(f"{__name__}.{family.name}"), "CASES", [])
]

# These only move values between processes, or hold them back. The transpiler's tests run them.
NEED_SERVERS = {"send", "recv", "listen_and_serv", "keep_state", "sum_over_shards"}
# These have no matrix for NumPy to work on. tests/core/tables compares them with a dict.
NEED_HASH_TABLES = {"create_hash_table", "create_hash_column", "hash_lookup"}
