"""What one compile said, in a form that can cross processes and be cached."""

import dataclasses
import re
from typing import Any, Literal, Self

from tpufit.planning.hlo import Buffer, buffers_in

Effort = Literal["low", "full"]

_BUFFERS_KEPT = 300
_SIZE = r"([\d.]+) ?([KMGT]?)i?B?"
# The wording of a refusal changes from one libtpu to the next.
_NEEDED = re.compile(rf"(?:Used {_SIZE} of|required for [^(]*\({_SIZE}\)|\(size={_SIZE}\) would)")
_ON_CHIP = re.compile(r"(?:space[ =]|memory on )(?:vmem|smem|sflag|cmem)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Compilation:
    """The compiler's answer for one step; sizes and counts are per device.

    Attributes:
        status: "rejected" is a fault in the program, "no_answer" one in the compiler.
        peak_bytes: When out of memory, what the compiler said it needs, if it did.
        traffic_bytes: Read from and written to memory, counting a loop's body once.
        origin: The traced operation that was rejected, if the compiler names it.
    """

    status: Literal["compiled", "out_of_memory", "rejected", "no_answer"]
    peak_bytes: int | None = None
    flops: float = 0.0
    traffic_bytes: float = 0.0
    buffers: tuple[Buffer, ...] = ()
    message: str = ""
    origin: str = ""

    @classmethod
    def of(cls, compiled: Any, platform: str, *, in_detail: bool = True) -> Self:
        if (memory := compiled.memory_analysis()) is None:
            return cls("compiled")
        arguments_and_results = (
            memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        )
        # Only the TPU compiler's own peak includes the temporaries.
        own_peak = getattr(memory, "peak_memory_in_bytes", 0) if platform == "tpu" else 0
        peak = int(own_peak or arguments_and_results + memory.temp_size_in_bytes)
        if not in_detail:
            return cls("compiled", peak)
        costs = compiled.cost_analysis() or {}
        found = set(buffers_in(compiled.as_text() or ""))
        largest = sorted(found, key=lambda b: (-b.bytes, b))[:_BUFFERS_KEPT]
        most_padded = sorted(found, key=lambda b: (b.unpadded_bytes - b.bytes, b))[:_BUFFERS_KEPT]
        return cls(
            "compiled",
            peak_bytes=peak,
            flops=max(0.0, costs.get("flops", 0.0)),
            traffic_bytes=max(0.0, costs.get("bytes accessed", 0.0)),
            buffers=tuple(dict.fromkeys(largest + most_padded)),
        )

    @classmethod
    def of_error(cls, error: BaseException | str) -> Self:
        text = str(error)
        message = text.strip().partition("\n")[0][:500]
        is_refusal = "RESOURCE_EXHAUSTED" in text or "out of memory" in message.lower()
        if not is_refusal or _ON_CHIP.search(message):
            origin = re.search(r'op_name="([^";]*)', text)
            return cls("rejected", message=message, origin=origin[1] if origin else "")
        needed = None
        if match := _NEEDED.search(text):
            number, unit = (group for group in match.groups() if group is not None)
            needed = int(float(number) * 1024 ** " KMGT".index(unit or " "))
        return cls("out_of_memory", peak_bytes=needed, message=message)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        buffers = (Buffer(dtype, tuple(shape), *rest) for dtype, shape, *rest in fields["buffers"])
        fields = fields | {"buffers": tuple(buffers)}
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))
