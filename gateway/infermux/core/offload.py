"""A model as a row of layers, so that it can be divided among cards and system memory."""

from msgspec import Struct


class Layer(Struct, frozen=True, kw_only=True):
    """The bytes that a part of a model takes on its device."""

    fixed: int = 0
    # In addition: the weights of its experts, which may stay in system memory without it.
    experts: int = 0
    per_slot: int = 0
    per_token: int = 0

    def size(self, slots: int, context: int) -> int:
        """Without its experts."""
        return self.fixed + self.per_slot * slots + self.per_token * context


class Offload(Struct, frozen=True, kw_only=True, cache_hash=True):
    """How a variant can be split. Each card takes a run of layers, after any left in RAM."""

    # In order, ending with the output layer, which is always on a card.
    layers: tuple[Layer, ...]
    # Bytes on every card, and in system memory whatever the split.
    per_card: int = 0
    host: Layer = Layer()
    # What the first card holds besides, such as a projector. `staging` is only for a split that
    # leaves weights in system memory, which are copied there for a prefill.
    first_card: Layer = Layer()
    staging: int = 0
    # What is already decided, as in `Split`, and the proportions of the cards' layers.
    gpu_layers: int | None = None
    cpu_experts: int | None = None
    shares: tuple[float, ...] = ()
    # True if the user's options keep a part off the cards, so that `MemoryEstimate` is not theirs.
    manual: bool = False


class Split(Struct, frozen=True, kw_only=True):
    """Where the layers of an `Offload` go."""

    # How many are on each of the placement's devices, in order.
    gpu_layers: tuple[int, ...]
    # How many of the first ones stay in system memory: whole, and only their experts.
    cpu_layers: int = 0
    cpu_experts: int = 0

    @property
    def partial(self) -> bool:
        return bool(self.cpu_layers or self.cpu_experts)
