"""Chat models: hosted providers selected by name, and a small local model."""
