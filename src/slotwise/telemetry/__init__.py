"""The logs and stats of ops and runners: rings bounded in bytes, kept in LMDB."""
