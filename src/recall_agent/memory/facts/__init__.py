"""Facts: append-only versions, and the state that is derived from them."""
