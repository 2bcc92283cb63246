"""The checks of `slotwise doctor`. None of them installs, creates or repairs anything."""
