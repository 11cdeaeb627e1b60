"""The encoders, as plain networks."""
