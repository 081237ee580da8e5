"""What each weight of a base becomes under adapters, as a recipe that yields tiles."""
