"""A frozen TorchScript module as an ordinary one."""

from typing import Any, Self

from torch import Tensor, nn
from torch.jit import ScriptModule


class _Shared:
    """Every copy of a trunk runs the one script, whose tensors they share."""

    def __init__(self, script: ScriptModule) -> None:
        self.script = script

    def __deepcopy__(self, _: object) -> Self:
        return self


class Scripted(nn.Module):
    """It has the script's tensors under their names, and takes the hooks that a script cannot."""

    def __init__(self, script: ScriptModule) -> None:
        super().__init__()
        for name, child in script.named_children():
            self.add_module(name, Scripted(child))  # type: ignore[arg-type]
        for name, parameter in script.named_parameters(recurse=False):
            self.register_parameter(name, nn.Parameter(parameter.detach(), parameter.requires_grad))
            parameter.detach_()
        for name, buffer in script.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self._shared = _Shared(script)  # last, or the names above would seem taken

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "_shared" not in vars(self):
                raise
            if isinstance(found := getattr(self._shared.script, name), Tensor | nn.Module):
                raise  # this module had it too, and is putting another in its place
            return found

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self._shared.script(*arguments, **keywords)
