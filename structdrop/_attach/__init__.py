"""Puts a layer after each block of a model, and takes it out again.

Start at `entry`. `attach` takes four steps:

1. Find the sites: `discovery` by the model's structure, or `selection` by `after=`.
2. Establish what each returns: `outputs`, from the table in `families` or from the module's `anatomy`.
3. Fit a copy of the layer to it: `fitting`, once `causality` allows.
4. Install it: `wiring`, with `sources` for padding and grids. `changes` keeps the record for `detach`.

What then runs with the model is `hooks.Site`. `reading` shows the site's output to the layer, `arguments`,
`calls` and `grids` bring it its own call's padding and grid, and `guards` and `attention` stand beside it.
In a block that ends in an add and a ReLU, `fusing` calls the site before those steps, which `tails` finds.

A pickled model names the classes of those modules, of `changes` and of `relay`, and holds their attributes.
Those names are a format: add to them, and never move or rename one.
"""

from .entry import attach, detach

__all__ = ["attach", "detach"]
