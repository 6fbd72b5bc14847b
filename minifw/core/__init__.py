"""What every op stands on: dtypes, devices, layouts, storage, dispatch and the tape.

Nothing here knows a particular op.
"""
