"""Folds adapters into a base: plan a recipe for every tensor, run the recipes, report."""
