"""What `attach` asks of a library. Each answer here is the one for a library that has nothing to add."""

from typing import Any, ClassVar, NamedTuple

from torch import nn

from ..._layers.modules import Layer
from ..changes import Changes
from ..introspection import parameters
from ..nodes import Node
from ..runtime.arguments import Padding, Source
from ..runtime.site import Site

# What a block returns, beside the layouts that are strings: (N, T, C), as a sequence or as patches.
SEQUENCE = "sequence"
PATCHES = "patches"


class Family(NamedTuple):
    """Blocks that are built alike. A path is a dotted attribute name, and starts at the block."""

    output: str = "NCHW"  # "NCHW", "NHWC", SEQUENCE or PATCHES
    mixed: bool = False  # whether maps of both orders occur in and between the blocks
    padding: str | None = None  # the argument with the padding; a SEQUENCE without one uses its model's
    marks: str = "real"  # as in `Padding`
    is_causal: bool | None = None  # for blocks that have no flag that says so
    idle: str | None = None  # the path to an nn.Dropout that fused attention never calls
    probabilities: str | None = None  # the path to an nn.Dropout that is always given attention's


class Library:
    package: ClassVar[str]  # as it is imported
    # Whether it keeps to habits: its lists of modules hold blocks, and a block returns the order it takes.
    is_regular: ClassVar[bool] = True
    is_for_images: ClassVar[bool] = False  # whether all its models are, and none of them is causal
    is_for_any_input: ClassVar[bool] = False  # whether its models' convolutions tell images from text
    model_method: ClassVar[str] = ""  # one that only its whole models have, and their towers
    moves_axes: ClassVar[set[str]] = set()  # the names by which a `forward` calls code that moves axes
    patch_dropout: ClassVar[str | None] = None  # the child with which a model may leave out some patches
    block_padding: ClassVar[str | None] = None  # the argument that marks the padding of its blocks
    carrier: ClassVar[Any] = None  # if its blocks checkpoint themselves: the pre-hook that brings masks in
    # The names through which a module's `forward` may reach one of torch's attention functions.
    attention_calls: ClassVar[set[str]] = {"scaled_dot_product_attention", "multi_head_attention_forward"}

    # These hold classes by their full names.
    families: ClassVar[dict[str, Family]] = {}  # blocks whose structure would tell too little
    whole_blocks: ClassVar[set[str]] = set()  # blocks of NCHW, whose insides see the map cut into pieces
    off_the_grid: ClassVar[set[str]] = set()  # blocks whose patches are out of order, or are not the last
    batch_second: ClassVar[set[str]] = set()  # blocks that return (T, N, C), with no flag that says so
    linears: ClassVar[set[str]] = set()  # linear layers of its own, with a weight of (takes, gives)

    def check_version(self) -> None:
        """Raise if the installed release is too old."""

    def is_block(self, module: nn.Module) -> bool:
        """Whether the library marks it as a block."""
        return False

    def is_causal(self, node: Node) -> bool | None:
        """Whether the module says that no token in it sees a later one. None if it says nothing."""
        flags = [vars(node.module).get(name) for name in ("is_causal", "is_decoder", "causal")]
        flags.append(node.family and node.family.is_causal)
        return any(flags) if any(isinstance(flag, bool) for flag in flags) else None

    def padding(self, holder: Node, site: Node) -> Padding | None:
        """The argument of `holder` that marks the padding of a site in it. Not asked about a `Family`."""
        name = self.block_padding
        takes_it = holder.is_block and name in parameters(type(holder.module))
        return Padding.of(holder.module, name) if name and takes_it else None

    def fixed_grid(self, embedding: nn.Module) -> Source | None:
        """The grid of a patch embedding that takes images of one size only."""
        return None

    def attention_site(self, node: Node) -> Site | None:
        """A site on the module's attention probabilities, if it computes any and the site can serve it."""
        return None

    def simplify(self, copy: nn.Module) -> None:
        """Make a module's scratch copy call only torch's own functions, which can run on stand-ins."""

    def other_names(self, model: nn.Module, site: str) -> list[str]:
        """What a plan's site may be called in this model, if the plan was made for a relative of it."""
        return []

    def guard(self, root: Node, sites: list[tuple[Node, Layer]], changes: Changes) -> None:
        """Keep the library's tools from losing these sites' layers. It is asked for any model."""
