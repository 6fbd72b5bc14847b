"""The words for a bad index or parameter, the same whether the host or a kernel met it."""

# What a check can blame. After `format(op)`, the numbers are still to be filled in.
BAD_INPUT_LENGTH = (
    "{}: an input length is {{index}}, but must be from 0 to the {{last}} time steps."
)
BAD_TARGET_LENGTH = "{}: a target length is {{index}}, but must be from 0 to the {{last}} labels."
BAD_LABEL = "{}: the targets hold {{index}}, but the classes are 0 to {{last}}."
BLANK_LABEL = "{}: the targets hold the blank, {{index}}. Pass a class that no label uses as blank."
BAD_OFFSET = "{}: cu_seqlens must rise from 0 to the total length, {{size}}, but hold {{index}}."

# For a sampler's parameters, the index is the flat position of a bad one.
BAD_CHANCE = "{}: probabilities must be between 0 and 1, but that of element {{index}} is not."
BAD_STD = "{}: std must be at least 0, but its element {{index}} is not."
BAD_RATE = "{}: rates must be finite and at least 0, but that of element {{index}} is not."
BAD_PARAMETERS = "{}: parameters must be finite and above 0, but one for element {{index}} is not."
BAD_WEIGHTS = (
    "{}: row {{index}} of the weights contains `inf`, `nan` or an element < 0, "
    "or does not have at least {} above zero."
)


def bad_index_message(blamed: str, index: int, size: int) -> str:
    """`blamed` is an op's name, or a whole message such as those above."""
    if "{index}" not in blamed:
        blamed += ": index {index} is out of range for size {size}."
    return blamed.format(index=index, size=size, last=size - 1)
