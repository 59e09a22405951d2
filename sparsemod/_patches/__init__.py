"""What PyTorch's own machinery needs in order to take sparse tensors, a piece in a file.

Importing these modules only declares their wraps and hooks; see Note [Wraps].
"""

from sparsemod._patches import (  # noqa: F401
    compiler,
    custom_functions,
    data_parallel,
    export,
    flop_counter,
    func_transforms,
    gradcheck,
    optimizers,
    processes,
    registration,
    state_dict,
    torchscript,
)
