"""What everything else builds on: errors, atomic writes, grids, images and manifests."""
