"""What the commands of `slotwise job` are made of."""
