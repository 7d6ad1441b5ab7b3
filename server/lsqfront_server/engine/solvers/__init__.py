"""The methods, by family, each beside its parts. `contract` says what they must do."""
