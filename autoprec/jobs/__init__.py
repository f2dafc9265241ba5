"""What a user asks for and gets back: options, suites, baselines and results."""
