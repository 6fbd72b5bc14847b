"""What a workload needs, worked out from its sizes. Imports no framework."""

from benchmarks.workloads import ImageWorkload, Sizes, Workload


def _matrix_weights(sizes: Workload) -> int:
    hidden, matrices = sizes.hidden or 4 * sizes.width, 3 if sizes.family == "llama" else 2
    return sizes.width * (sizes.layers * (4 * sizes.width + matrices * hidden) + sizes.vocabulary)


def _convolutions(sizes: ImageWorkload) -> list[tuple[int, int]]:
    """For each, its outputs per image and its weights per output."""
    side, inputs = sizes.side, sizes.widths[0]
    found = [(side * side * inputs, 3 * 9)]
    for stage, width in enumerate(sizes.widths):
        side = (side + 1) // 2 if stage else side
        outputs = side * side * width
        found += [(outputs, 9 * inputs), *[(outputs, 9 * width)] * (2 * sizes.blocks - 1)]
        if stage:
            found.append((outputs, inputs))  # the shortcut
        inputs = width
    return found


def product_flops(sizes: Sizes) -> int:
    """Of one batch. Backward counts as twice forward, and causal attention as half its square."""
    if isinstance(sizes, ImageWorkload):
        per_image = sum(outputs * weights for outputs, weights in _convolutions(sizes))
        return 6 * sizes.batch * (per_image + sizes.widths[-1] * sizes.classes)
    attention = sizes.layers * sizes.length * sizes.width
    return 6 * sizes.batch * sizes.length * (_matrix_weights(sizes) + attention)


def memory_estimate(sizes: Sizes, compiled: bool) -> int:
    """A generous guess at the bytes that a PyTorch process takes on the GPU."""
    context = 2**30
    if isinstance(sizes, ImageWorkload):
        return context + 8 * sizes.batch * sum(outputs for outputs, _ in _convolutions(sizes))
    per_feature, per_logit = (40, 6) if compiled else (60, 14)
    per_token = per_feature * sizes.layers * sizes.width + per_logit * sizes.vocabulary
    return context + 20 * _matrix_weights(sizes) + sizes.batch * sizes.length * per_token
