"""The reasons that a program may act on. Each is a value, and its text is made from it."""

import enum


class Cause(enum.Enum):
    COMPILING = "its kernels were still compiling, which happens once"
    DEVICE_BUSY = "the device was too busy for a steady timing, so the kernels will be timed again later"
    FALLBACK_OFF = "With fallback=False, {refusal}"
    ABOVE_VULKAN_LIMIT = "head_dim {width} is above vulkan_max_head_dim ({limit})"
    NO_SUCH_VULKAN_DEVICE = "vulkan_device {wanted!r} matches none of {known}"

    def text(self, **facts: object) -> "Reason":
        return _reason(self.value.format(**facts), self)

    @staticmethod
    def of(given: object) -> "Cause | None":
        """Of a reason in a report or in `get_backend_info`, or of an error. None for one that is only for people."""
        reason = next(iter(given.args), None) if isinstance(given, Exception) else given
        return reason.cause if isinstance(reason, Reason) else None


class Reason(str):
    cause: Cause | None


def _reason(text: str, cause: Cause | None) -> Reason:
    reason = Reason(text)
    reason.cause = cause
    return reason


def about(backend: str, reason: str) -> Reason:
    return _reason(f"{backend}: {reason}", Cause.of(reason))
