"""A model as a row of layers, so that it can be divided among cards and system memory."""

from msgspec import Struct


class Layer(Struct, frozen=True, kw_only=True):
    """The bytes that a part of a model takes on its device."""

    fixed: int = 0
    # The weights of the layer's experts. They are not in `fixed`, and may stay in system memory.
    experts: int = 0
    per_slot: int = 0
    per_token: int = 0

    def size(self, slots: int, context: int) -> int:
        """Return the layer's bytes, not counting its experts."""
        return self.fixed + self.per_slot * slots + self.per_token * context


class Offload(Struct, frozen=True, kw_only=True, cache_hash=True):
    """How a variant can be split. Each card takes a run of layers, after any left in RAM."""

    # In order, ending with the output layer, which is always on a card.
    layers: tuple[Layer, ...]
    # The overhead on every card, and in system memory, whatever the split.
    per_card: int = 0
    host: Layer = Layer()
    # The overhead on another machine's CPU, if that is not `per_card`.
    per_borrowed_cpu: int | None = None
    # What the first card also holds, such as a projector. `staging` is the room into which a
    # prefill copies weights, and is needed only if the split leaves some in system memory.
    first_card: Layer = Layer()
    staging: int = 0
    # Counts that are fixed in advance (see `Split`), and the cards' proportions of the layers.
    gpu_layers: int | None = None
    cpu_experts: int | None = None
    shares: tuple[float, ...] = ()
    # True if the user's options keep a part off the cards, which `MemoryEstimate` does not reflect.
    manual: bool = False


class Split(Struct, frozen=True, kw_only=True):
    """Where the layers of an `Offload` go."""

    # The number of layers on each of the placement's devices, in order.
    gpu_layers: tuple[int, ...]
    # How many of the first layers stay in system memory, and how many leave only experts there.
    cpu_layers: int = 0
    cpu_experts: int = 0
    # Only with borrowed devices: the output layer stays in this machine's system memory, although
    # `gpu_layers` counts it as the last device's.
    output_in_ram: bool = False

    @property
    def partial(self) -> bool:
        return bool(self.cpu_layers or self.cpu_experts)
