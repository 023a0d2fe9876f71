"""The base of the runtime: errors, atomic writes, grids, images and manifests."""
