"""Opens the models that release 0.1.0 saved with `torch.save`, which hold two hooks of this class."""

from torch import nn
from torch.utils.hooks import RemovableHandle


class _StepWatcher:
    handles: tuple[RemovableHandle, ...]

    def before(self, *_: object) -> None:
        """The step is now found at each attention call."""

    after = before


def remove_saved_hooks(model: nn.Module) -> None:
    if (watcher := vars(model).pop("_aule_steps", None)) is not None:
        for handle in watcher.handles:
            handle.remove()
