"""Everything that the full training scripts add to the toolbox in `common/`."""
