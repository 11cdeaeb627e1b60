"""Which videos train, validate and test: groups, folds and the leak guard."""
