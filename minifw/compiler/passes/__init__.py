"""Rewrites of a traced step. `pipeline` lists them in the order that they run.

A pattern pass runs before backward is traced. It calls a fused op as a user would, so the tape gets
the fused gradient. A late pass runs on the whole step, and knows nothing of gradients.
"""
