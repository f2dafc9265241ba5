"""Testing a recipe's accuracy and measuring its cost, through an executor."""
