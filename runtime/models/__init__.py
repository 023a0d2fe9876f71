"""All model-specific runtime code, and the registry of models."""
