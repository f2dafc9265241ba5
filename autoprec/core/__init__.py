"""How every layer reports bad input: errors, records, files, secrets and the user's lines."""
