"""Everything that is particular to one model, and the registry that names the models."""
