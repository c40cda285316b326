"""The base class of activations and losses, which kernels run directly or by callback."""

from typing import Any


class CompiledPart:
    """Base of `Activation` and `Loss`, which cache user-defined functions as `_callback`."""

    name: str
    built_in_code: int | None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        # A callback's address is invalid in another process.
        return {name: value for name, value in vars(self).items() if name != "_callback"}

    @property
    def built_in(self) -> bool:
        return self.built_in_code is not None
