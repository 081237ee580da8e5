"""What goes out with a result: its recipe, its model card, and a header without private notes."""
