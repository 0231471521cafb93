"""The try-out model, which runs on this machine and needs no account."""
