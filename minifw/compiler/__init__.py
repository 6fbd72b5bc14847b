"""Trace a step once, rewrite it into fused kernels, plan its memory, and replay it.

`function` keeps the recordings of one function. `tracing` makes one: `tracer` builds the `graph`,
`guards` note what it assumed, `passes` rewrite it and `program` turns it into launches.
`recording` replays it, and `backward` does so for the gradients of its results.
"""
