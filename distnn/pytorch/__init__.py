"""Trains PyTorch modules and losses with distnn's trainers. Only `module` can be imported without PyTorch."""

REENTRANT_FIX = (
    "A fit gets no gradients through torch.utils.checkpoint with use_reentrant=True. Pass use_reentrant=False, which a "
    "Hugging Face model takes as gradient_checkpointing_kwargs={'use_reentrant': False}."
)
