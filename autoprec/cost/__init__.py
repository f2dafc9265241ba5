"""What a step costs: counted, timed, or predicted for a GPU."""
