"""Installs the integrations with those parts of ``torch.distributed`` that this build has."""

import torch

from sparsemod.integrations.imports import import_after

if torch.distributed.is_available():
    from sparsemod.integrations import collectives, ddp  # noqa: F401

    import_after("torch.distributed.fsdp", "sparsemod.integrations.fsdp")
    import_after(
        "torch.distributed.checkpoint.state_dict", "sparsemod.integrations.checkpoint_keys"
    )

if torch.distributed.is_available() and torch.distributed.rpc.is_available():
    from sparsemod.integrations import rpc  # noqa: F401

    import_after("torch.distributed.optim.optimizer", "sparsemod.integrations.remote_optim")
