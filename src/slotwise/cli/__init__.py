"""The `slotwise` command: one module per command or group."""
